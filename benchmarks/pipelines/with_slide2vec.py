"""slide2vec's own reader and loop, around a timm model."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from slide2vec.runtime import batching
from slide2vec.runtime.types import LoadedModel
from torchvision import transforms

import common
import loaders


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--backend", default="openslide")
    parser.add_argument("--trace", type=Path, help="save each kernel's start and end here")
    args = parser.parse_args()
    network, coords = common.build_model(args.model), common.grid(args.slide, args.size, args.tiles)
    tiling = loaders.slide2vec_tiling(coords, args.size)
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
        loader = loaders.slide2vec(
            args.slide, coords, args.size, args.batch_size, args.workers, args.backend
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
