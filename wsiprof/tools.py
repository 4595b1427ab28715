"""What `--like` follows of CLAM, TRIDENT and STAMP, besides their encoders and their files."""

from dataclasses import dataclass

from wsiprof.errors import InputError

#: The tile that these tools are most often asked for.
USUAL_PATCH_SIZE = 256
# Each spacing's upper bound, in µm/px, and the magnification that TRIDENT takes it for.
_TRIDENT_BANDS = ((0.16, 80), (0.2, 60), (0.3, 40), (0.6, 20), (1.2, 10), (2.4, 5))


@dataclass(frozen=True)
class Tool:
    """Its default scale is one of `mag`, `mpp` and `level`. With no `patch_size`, a model's own.

    A tool that `shrinks` resizes what it read to the patch size, before the model's own transform.
    """

    label: str
    shrinks: bool
    mag: float | None = None
    mpp: float | None = None
    level: int | None = None
    patch_size: int | None = None


TOOLS = {
    "clam": Tool("CLAM", shrinks=False, level=0),
    "trident": Tool("TRIDENT", shrinks=True, mag=20.0),
    "stamp": Tool("STAMP", shrinks=True, mpp=256 / 224, patch_size=224),
}


def trident_scale(mag: float, patch_size: int | None) -> str:
    """How the names of its folders for such tiles begin."""
    return f"{mag:g}x_{patch_size}px_"


def trident_folder(mag: float, patch_size: int | None, overlap: int) -> str:
    return f"{trident_scale(mag, patch_size)}{overlap}px_overlap"


def trident_magnification(mpp: float) -> int:
    for bound, magnification in _TRIDENT_BANDS:
        if round(mpp, 4) < bound:
            return magnification
    raise InputError(f"TRIDENT has no magnification for {mpp:.3g} µm/px; check --slide-mpp")
