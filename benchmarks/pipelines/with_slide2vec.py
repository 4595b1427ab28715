"""slide2vec's own reader and loop, around a timm model."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from slide2vec.data.dataset import TileIndexDataset
from slide2vec.data.tile_reader import OnTheFlyBatchTileCollator
from slide2vec.runtime import batching
from slide2vec.runtime.types import LoadedModel
from torchvision import transforms

import common


def tiling_of(args):
    x, y = common.grid(args.slide, args.size, args.tiles).T
    sizes = ("read_tile_size_px", "requested_tile_size_px", "tile_size_lv0", "step_px_lv0")
    return SimpleNamespace(
        **dict.fromkeys(sizes, args.size),
        x=x,
        y=y,
        num_tiles=len(x),
        read_level=0,
        overlap=0,
        level_downsamples=[1.0],
    )


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--backend", default="openslide")
    parser.add_argument("--trace", type=Path, help="save each kernel's start and end here")
    args = parser.parse_args()
    network, tiling = common.build_model(args.model), tiling_of(args)
    loaded = LoadedModel(
        name=args.model,
        level="tile",
        model=SimpleNamespace(encode_tiles=network),
        transforms=transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
        ),
        feature_dim=0,
        device=common.DEVICE,
    )

    def extract():
        collator = OnTheFlyBatchTileCollator(
            image_path=Path(args.slide), tiling_result=tiling, backend=args.backend
        )
        order = collator.ordered_indices
        loader = torch.utils.data.DataLoader(
            TileIndexDataset(order),
            collate_fn=collator,
            batch_sampler=collator.build_batch_sampler(
                batch_size=args.batch_size, dataset_indices=order
            ),
            **batching.dataloader_kwargs(
                device=common.DEVICE, num_workers=args.workers, prefetch_factor=2
            ),
        )
        _, features = batching.run_forward_pass(
            loader,
            loaded,
            torch.autocast("cuda") if common.DEVICE.type == "cuda" else nullcontext(),
            batch_preprocessor=batching.build_batch_preprocessor(loaded, tiling),
        )
        return features.float().numpy()

    if args.trace is None:
        common.run(args, extract)
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        common.run(args, extract)
    np.save(args.trace, common.kernel_times(profiler))


if __name__ == "__main__":
    main()
