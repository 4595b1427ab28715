"""Feature extraction as most people write it: a DataLoader that reads a region for each tile."""

import numpy as np
import openslide
import torch
from PIL import ImageFilter
from torchvision import transforms

import common


class Tiles(torch.utils.data.Dataset):
    def __init__(self, args):
        self.args, self.slide = args, None
        self.coords = common.grid(args.slide, args.size, args.tiles).tolist()
        self.transform = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
        )

    def __len__(self):
        return len(self.coords)

    def __getitem__(self, index):
        if self.slide is None:
            self.slide = openslide.OpenSlide(self.args.slide)
        tile = self.slide.read_region(self.coords[index], 0, (self.args.size,) * 2).convert("RGB")
        for _ in range(self.args.filters):
            tile = tile.filter(ImageFilter.MedianFilter(3))
        return self.transform(tile)


def batches(args):
    options = {"num_workers": args.workers, "pin_memory": args.pin_memory}
    yield from torch.utils.data.DataLoader(Tiles(args), args.batch_size, **options)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--filters", type=int, default=0, help="median filters in the transform")
    parser.add_argument("--pin-memory", action="store_true")
    args = parser.parse_args()
    model = common.build_model(args.model)

    @torch.inference_mode()
    def extract():
        with torch.autocast(common.DEVICE.type, enabled=common.DEVICE.type == "cuda"):
            features = [model(batch.to(common.DEVICE)).float().cpu() for batch in batches(args)]
        return np.concatenate(features)

    common.run(args, extract)


if __name__ == "__main__":
    main()
