"""TRIDENT's `features_ENCODER/ID.h5`, and the `patches/ID_patches.h5` beside that folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py

from wsiprof import __version__
from wsiprof.engine.outputs.hdf5 import Hdf5Layout, new_file, read_attributes
from wsiprof.engine.outputs.layout import SlideEmbeddings
from wsiprof.per_model import encoder_name
from wsiprof.system.atomic import written_whole
from wsiprof.tools import trident_magnification


class TridentLayout(Hdf5Layout):
    stands_in = True

    @contextmanager
    def writing_others(self, path: Path, embeddings: SlideEmbeddings) -> Iterator[None]:
        """With the coordinates, TRIDENT's other encoders take the same tiles."""
        patches = path.parent.with_name("patches") / f"{path.stem}_patches.h5"
        with ExitStack() as stack:
            if not patches.exists() or _may_replace(patches, embeddings):
                patches.parent.mkdir(exist_ok=True)
                with new_file(stack.enter_context(written_whole(patches))) as file:
                    _add_coords(file, embeddings)
                    file.attrs["wsiprof_version"] = __version__
            yield
        _lock(path).unlink(missing_ok=True)  # Or TRIDENT would go on passing the slide over.

    def _describe(self, file: h5py.File, embeddings: SlideEmbeddings) -> None:
        slide, settings = embeddings.slide, embeddings.settings
        _add_coords(file, embeddings)
        file[self.dataset].attrs.update(
            name=slide.id, savetodir=settings.embeddings, encoder=encoder_name(settings)
        )
        file.attrs.update(read_level=slide.level, read_size=slide.read_edge)

    def _is_being_written(self, path: Path) -> bool:
        return _lock(path).exists()


def _add_coords(file: h5py.File, embeddings: SlideEmbeddings) -> None:
    """Whatever the given coordinates stated is passed on, and the rest is filled in."""
    slide, settings = embeddings.slide, embeddings.settings
    size, mag = settings.patch_size, settings.mag
    assert size and mag and settings.embeddings
    own = trident_magnification(slide.slide_mpp) if slide.slide_mpp else None
    own = embeddings.stated.get("level0_magnification", own)
    attributes: dict[str, Any] = {
        "patch_size_level0": round(size * own / mag if own else slide.read_edge * slide.downsample),
        "level0_magnification": own or mag * slide.read_edge * slide.downsample / size,
        "target_magnification": mag,
        "overlap": round(settings.overlap * size),
        "name": slide.id,
        "savetodir": str(Path(settings.embeddings).parent),
        "level0_width": slide.width,
        "level0_height": slide.height,
        **embeddings.stated,
        "patch_size": size,
    }
    file.create_dataset("coords", data=embeddings.coords).attrs.update(attributes)


def _lock(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


def _may_replace(patches: Path, embeddings: SlideEmbeddings) -> bool:
    """Never TRIDENT's own, nor the ones that this run was given."""
    settings, source = embeddings.settings, embeddings.slide.tiles_from
    try:
        is_ours = "wsiprof_version" in read_attributes(patches)
        is_given = bool(source and patches.samefile(source))
    except OSError:
        return False
    return is_ours and settings.force and not (settings.resume or is_given)
