"""Features as other tools make them: OpenSlide, Pillow, and a model that shows every change."""

from pathlib import Path

import h5py
import numpy as np
import openslide
import torch
from PIL import Image
from torchvision import transforms

from wsiprof.presets import IMAGENET


class Dots(torch.nn.Module):
    def forward(self, images):
        return images[:, :, 3::16, 5::16].flatten(1)


class Larger(Dots):
    pretrained_cfg = {"input_size": (3, 288, 288), "mean": (0.5,) * 3, "std": (0.5,) * 3}  # noqa: RUF012

    def forward(self, images):
        return {"size": images.shape, "dots": super().forward(images)}


class Brittle(torch.nn.Module):
    """Its stream is large beside what it carries, which autocast keeps and fp16 rounds away."""

    def forward(self, images):
        return (Dots()(images) + 1000) - 1000


def features_of(
    slide, coords, size, level=0, via=None, to=224, crop=224, method="bilinear", stats=IMAGENET
):
    method = transforms.InterpolationMode(method)
    steps = transforms.Resize(to, method), transforms.CenterCrop(crop), transforms.ToTensor()
    transform = transforms.Compose([*steps, transforms.Normalize(stats.mean, stats.std)])
    with openslide.OpenSlide(slide) as opened:
        tiles = [opened.read_region(xy, level, (size, size)) for xy in np.asarray(coords).tolist()]
    tiles = [tile.convert("RGB").resize((via or size,) * 2, Image.BICUBIC) for tile in tiles]
    return Dots()(torch.stack([*map(transform, tiles)])).numpy()


def stamps_tiles(slide, coords, extent, size=224):
    """Each is cut from a square of whole tiles, which is resized before its alpha is dropped."""
    across, tiles = max(1, 1024 // extent), []
    with openslide.OpenSlide(slide) as opened:
        for cell in np.asarray(coords) // extent:
            corner, (x, y) = cell // across * across * extent, cell % across * size
            square = opened.read_region(corner.tolist(), 0, (across * extent,) * 2)
            square = np.asarray(square.resize((across * size,) * 2).convert("RGB"))
            tiles.append(square[y : y + size, x : x + size])
    return np.stack(tiles)


def stamps_features(slide, coords, extent):
    tiles = torch.from_numpy(stamps_tiles(slide, coords, extent)).permute(0, 3, 1, 2) / 255
    return Dots()(transforms.Normalize(IMAGENET.mean, IMAGENET.std)(tiles)).numpy()


def write_hdf5(path, attributes=(), **datasets):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file[name] = values
        file["coords"].attrs.update(dict(attributes))
