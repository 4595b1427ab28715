"""Filling in what `--like` leaves to the tool, so that the engine and the session have it all."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from wsiprof.errors import InputError
from wsiprof.inputs.coords_and_masks import COORDINATES, find_companion
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.per_model import TRIDENT_PREFIX, per_model
from wsiprof.presets import find_preset
from wsiprof.settings import MPP_AT_1X, Settings
from wsiprof.tool_presets import TOOL_PRESETS
from wsiprof.tools import TOOLS, USUAL_PATCH_SIZE, trident_folder

if TYPE_CHECKING:
    from wsiprof.engine.tiling.coords.coordinates import Coordinates

_TRIED_SLIDES = 20
_CLAM_FOLDERS = ("h5_files", "pt_files")
_TRIDENT_FOLDER = re.compile(r"[\d.]+x_\d+px_\d+px_overlap")


def with_tools_defaults(settings: Settings, slides: list[SlideEntry]) -> Settings:
    if settings.like is None:
        return settings
    settings, found = _with_our_names(settings), _first_coordinates(settings, slides)
    tool = TOOLS[settings.like or ""]
    if found and found.geometry:
        # CLAM reads each file as it is, and the others make all their tiles one size.
        own_size = found.geometry.tile_size if tool.shrinks else None
        settings = replace(settings, patch_size=settings.patch_size or own_size)
    else:
        size = settings.patch_size or tool.patch_size or _makers_patch_size(settings)
        settings = replace(settings, patch_size=size)
        if settings.target_mpp is None and settings.level is None:
            settings = replace(settings, mag=tool.mag, mpp=tool.mpp, level=tool.level)
    if settings.like == "clam" and (given := Path(settings.embeddings or "")).name in _CLAM_FOLDERS:
        return replace(settings, embeddings=str(given.parent))
    return _for_trident(settings, found) if settings.like == "trident" else settings


def _with_our_names(settings: Settings) -> Settings:
    """The tool's names for its encoders serve too. Its ResNet-50 is never the whole one."""
    ours = {each.name: name for name, each in TOOL_PRESETS[settings.like or ""].items()}
    if "clam-resnet50" in ours.values():
        ours["resnet50"] = "clam-resnet50"
    parts = (word.partition("=") for word in settings.also_model)
    further = tuple(ours.get(name, name) + sign + weights for name, sign, weights in parts)
    return replace(settings, model=ours.get(settings.model, settings.model), also_model=further)


def _first_coordinates(settings: Settings, slides: list[SlideEntry]) -> "Coordinates | None":
    if settings.coords is None:
        return None
    from wsiprof.engine.tiling.coords.read import read_coordinates

    for slide in slides[:_TRIED_SLIDES]:
        with suppress(InputError):  # The slide fails with that when its turn comes.
            return read_coordinates(find_companion(COORDINATES, settings.coords, slide), slide)
    return None


def _makers_patch_size(settings: Settings) -> int:
    presets = {each.model: find_preset(each.model) for each in per_model(settings)}
    sizes = {name: preset.patch_size for name, preset in presets.items() if preset}
    if len(set(sizes.values())) > 1:
        told = ", ".join(f"{name} {size} px" for name, size in sizes.items())
        raise InputError(
            f"the models' makers use tiles of different sizes ({told}); run them one at a time, or"
            " choose one size for all with --patch-size"
        )
    return next(iter(sizes.values()), USUAL_PATCH_SIZE)


def _for_trident(settings: Settings, found: "Coordinates | None") -> Settings:
    """It counts in magnifications, and names its folders by them."""
    asked, stated = settings.target_mpp, found.magnifications if found else None
    mag = MPP_AT_1X / asked if asked else stated[1] if stated else TOOLS["trident"].mag
    settings = replace(settings, mag=settings.mag or mag, mpp=None)
    if settings.embeddings is None:
        return settings
    return replace(settings, embeddings=str(_folder_of_scale(settings, found)))


def _folder_of_scale(settings: Settings, found: "Coordinates | None") -> Path:
    """The one that holds `patches` and the folders of features. Any of them may have been named."""
    given = Path(settings.embeddings or "")
    if given.name.startswith(TRIDENT_PREFIX) and _TRIDENT_FOLDER.fullmatch(given.parent.name):
        return given.parent
    if _TRIDENT_FOLDER.fullmatch(given.name):
        return given
    if found and found.magnifications:  # Its folder may have another name, by --coords_dir.
        patches = Path(found.path).parent.resolve()
        if patches.name == "patches" and given.resolve() in patches.parents[:2]:
            return given / patches.parent.relative_to(given.resolve())
    overlap = round(settings.overlap * (settings.patch_size or 0))
    if found and isinstance(stated := found.stated.get("overlap"), int):
        overlap = stated
    return given / trident_folder(settings.mag or 0, settings.patch_size, overlap)
