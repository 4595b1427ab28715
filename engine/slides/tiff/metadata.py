"""What a TIFF's tags and descriptions say of its spacing, its objective and its channels."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tifffile import TiffFile, TiffPage

from wsiprof.engine.slides.blocks import UnsupportedLayoutError

_MICRONS_IN_OME_UNIT = {
    **{"m": 1e6, "dm": 1e5, "cm": 1e4, "mm": 1e3, "nm": 1e-3, "pm": 1e-6, "in": 25400.0},
    **dict.fromkeys(("\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "um", "micron"), 1.0),
}
_MICRONS_IN_TIFF_UNIT = {2: 25400.0, 3: 1e4, 4: 1e3, 5: 1.0}
_NUMBER = r"\s*(\d*\.?\d+)"
_POWERS = (
    rf"\|\s*AppMag\s*={_NUMBER}",  # Aperio
    rf"<Magnification>{_NUMBER}",  # QPTIFF
    rf"<Objective>{_NUMBER}\s*[xX]",
)
_MAX_POWER = 200
_DYES = re.compile(r"dapi|hoechst|fitc|tritc|[gry]fp|alexa|opal|texas|\b(cy|af) ?\d", re.IGNORECASE)
_PRIMARIES = ("red", "green", "blue")
_OME_COLOURS = {"-16776961": "red", "16711935": "green", "65535": "blue"}
_PHOTOGRAPHS = re.compile(r"label|macro|thumb|overview|preview|mask", re.IGNORECASE)
_SMALLEST_SCAN = 1024

#: µm/px along x and along y.
Spacing = tuple[float | None, float | None]


def as_power(text: str | None) -> float | None:
    """An objective's power, or None for what cannot be one."""
    with suppress(ValueError):
        power = float((text or "").strip().rstrip("xX"))
        return power if 0 < power <= _MAX_POWER else None
    return None


def described_power(description: str) -> float | None:
    matches = (re.search(pattern, description) for pattern in _POWERS)
    return next(filter(None, (as_power(match[1]) for match in matches if match)), None)


def described_spacing(file: TiffFile) -> Spacing:
    description = file.pages.first.description
    if file.is_svs:
        stated = re.search(rf"\|\s*MPP\s*={_NUMBER}", description)
        return float(stated[1]) if stated else None, None
    return next(iter(_philips_spacings(description, "Attribute")), (None, None))


def tagged_mpp(page: TiffPage, axis: str) -> float | None:
    pixels, length = page.tags.valueof(f"{axis}Resolution", (0, 0))[:2]
    unit = _MICRONS_IN_TIFF_UNIT.get(page.resolutionunit)
    if unit is None or not length:
        return None
    return float(unit * length / pixels) if pixels else math.inf


def stated_downsamples(pages: Sequence[TiffPage]) -> list[float | None]:
    """What each page claims, true or not, against the first."""
    listed = _philips_spacings(pages[0].description, "Attribute/Array/DataObject/Attribute")
    spacings = [each[0] for each in listed] if len(listed) == len(pages) else map(_pitch, pages)
    return ratios(list(spacings))


def ratios(spacings: Sequence[float | None]) -> list[float | None]:
    return [each / spacings[0] if each and spacings[0] else None for each in spacings]


class OmeImage:
    """The description of the image that has this size, or an empty one."""

    def __init__(self, file: TiffFile, width: int, height: int) -> None:
        self._root = _parse(file.ome_metadata or "")
        self._images = [i for i in self._root.iterfind("{*}Image") if min(_ome_size(i))]
        found = (image for image in self._images if _ome_size(image) == (width, height))
        self._image = next(found, Element("Image"))

    @property
    def spacing(self) -> Spacing:
        return _ome_mpp(self._image, "X"), _ome_mpp(self._image, "Y")

    @property
    def power(self) -> float | None:
        """Of the objective that the image names, or else of the only one."""
        objectives = self._root.findall("{*}Instrument/{*}Objective")
        if (named := self._image.find("{*}ObjectiveSettings")) is not None:
            objectives = [each for each in objectives if each.get("ID") == named.get("ID")]
        powers = {as_power(each.get("NominalMagnification")) for each in objectives}
        return powers.pop() if len(powers) == 1 else None

    def check_alone(self) -> None:
        """Raises where another region was scanned too, as its tissue would be left out."""
        (width, height), mpp = _ome_size(self._image), self.spacing[0]
        for image in self._images:
            (across, down), other = _ome_size(image), _ome_mpp(image, "X")
            # Focal planes, and flattened levels that copy the spacing, have the same shape.
            same_shape = abs(across * height - down * width) <= 2 * (width + height)
            is_scan = min(across, down) >= _SMALLEST_SCAN and not same_shape
            is_scan &= not _PHOTOGRAPHS.search(image.get("Name", ""))
            if is_scan and mpp and other and math.isclose(mpp, other, rel_tol=0.01):
                raise SeveralScansError

    def channel_order(self) -> list[int] | None:
        """Which of three grey channels are red, green and blue, if they say. Raises for dyes."""
        channels = self._image.findall("{*}Pixels/{*}Channel")
        names = [each.get("Name", "").strip().lower() for each in channels]
        for channel, name in zip(channels, names, strict=True):
            methods = channel.get("IlluminationType", "") + channel.get("ContrastMethod", "")
            if "fluorescence" in methods.lower() or _DYES.search(name + channel.get("Fluor", "")):
                raise UnsupportedLayoutError("its channels are of fluorescence")
        for colours in (names, [_OME_COLOURS.get(each.get("Color", ""), "") for each in channels]):
            if sorted(colours) == sorted(_PRIMARIES):
                return [colours.index(primary) for primary in _PRIMARIES]
        return None


class SeveralScansError(UnsupportedLayoutError):
    def __str__(self) -> str:
        return "it holds several scanned regions"


def _parse(text: str) -> Element:
    with suppress(ElementTree.ParseError, ValueError):
        return ElementTree.fromstring(text)
    return Element("none")


def _ome_size(image: Element) -> tuple[int, int]:
    with suppress(KeyError, ValueError, IndexError):
        pixels = image.findall("{*}Pixels")[0].attrib
        return int(pixels["SizeX"]), int(pixels["SizeY"])
    return 0, 0


def _ome_mpp(image: Element, axis: str) -> float | None:
    with suppress(KeyError, ValueError, IndexError):
        pixels = image.findall("{*}Pixels")[0].attrib
        unit = _MICRONS_IN_OME_UNIT[pixels.get(f"PhysicalSize{axis}Unit", "um")]
        return float(pixels[f"PhysicalSize{axis}"]) * unit
    return None


def _philips_spacings(description: str, below_image: str) -> list[Spacing]:
    """Tools that rewrite a Philips TIFF keep its XML, but OpenSlide then ignores that."""
    if "DPUfsImport" not in description:
        return []
    for image in _parse(description).iterfind(".//DataObject[@ObjectType='DPScannedImage']"):
        if image.findtext("Attribute[@Name='PIM_DP_IMAGE_TYPE']") == "WSI":
            found = image.iterfind(f"{below_image}[@Name='DICOM_PIXEL_SPACING']")
            with suppress(ValueError):
                pairs = ((each.text or "").replace('"', "").split() for each in found)
                return [(1e3 * float(across), 1e3 * float(down)) for down, across in pairs]
    return []


def _pitch(page: TiffPage) -> float | None:
    """A pixel's width. With no unit, it can still be compared with another level's."""
    with suppress(TypeError, ValueError, ZeroDivisionError):
        pixels, length = page.tags.valueof("XResolution", (0, 0))[:2]
        return float(_MICRONS_IN_TIFF_UNIT.get(page.resolutionunit, 1) * length / pixels)
    return None
