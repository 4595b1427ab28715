"""Other tools' readers, each giving (rows, uint8 NCHW tiles) for one slide's coordinates."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openslide
import torch
from torch.utils.data import DataLoader


class _Regions(torch.utils.data.Dataset):
    def __init__(self, path: Path, coords: np.ndarray, size: int) -> None:
        self.path, self.coords, self.size, self.slide = path, coords.tolist(), size, None

    def __len__(self) -> int:
        return len(self.coords)

    def __getitem__(self, row: int):
        self.slide = self.slide or openslide.OpenSlide(self.path)
        tile = self.slide.read_region(self.coords[row], 0, (self.size, self.size)).convert("RGB")
        return row, torch.from_numpy(np.array(tile)).permute(2, 0, 1)


def per_tile(path: Path, coords: np.ndarray, size: int, batch_size: int, workers: int):
    pin = torch.cuda.is_available()
    return DataLoader(_Regions(path, coords, size), batch_size, num_workers=workers, pin_memory=pin)


def slide2vec_tiling(coords: np.ndarray, size: int) -> SimpleNamespace:
    sizes = ("read_tile_size_px", "requested_tile_size_px", "tile_size_lv0", "step_px_lv0")
    return SimpleNamespace(
        **dict.fromkeys(sizes, size),
        x=coords[:, 0],
        y=coords[:, 1],
        num_tiles=len(coords),
        read_level=0,
        overlap=0,
        level_downsamples=[1.0],
    )


def slide2vec(
    path: Path, coords: np.ndarray, size: int, batch_size: int, workers: int, backend: str
):
    """Its collator, sampler and loader options, put together as its own pipeline does."""
    from slide2vec.data.dataset import TileIndexDataset
    from slide2vec.data.tile_reader import OnTheFlyBatchTileCollator
    from slide2vec.runtime.batching import dataloader_kwargs

    if backend == "cucim":
        import cucim  # noqa: F401 (here, or each worker would import it while it is timed)

    collator = OnTheFlyBatchTileCollator(
        image_path=Path(path), tiling_result=slide2vec_tiling(coords, size), backend=backend
    )
    order = collator.ordered_indices
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return DataLoader(
        TileIndexDataset(order),
        collate_fn=collator,
        batch_sampler=collator.build_batch_sampler(batch_size=batch_size, dataset_indices=order),
        **dataloader_kwargs(device=device, num_workers=workers, prefetch_factor=2),
    )
