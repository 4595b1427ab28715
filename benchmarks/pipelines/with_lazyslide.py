"""LazySlide's own tiling and feature extraction, around a timm model. --tiles is not used."""

import lazyslide
from torchvision import transforms
from wsidata import open_wsi

import common


def main():
    args = common.parser(__doc__).parse_args()
    model, slide = common.build_model(args.model), open_wsi(args.slide, store=None)
    lazyslide.pp.find_tissues(slide)
    lazyslide.pp.tile_tissues(slide, args.size)
    options = {"batch_size": args.batch_size, "num_workers": args.workers, "pbar": False}
    options |= {"transform": transforms.ToTensor(), "device": str(common.DEVICE)}
    common.run(
        args, lambda: lazyslide.tl.feature_extraction(slide, model, return_features=True, **options)
    )


if __name__ == "__main__":
    main()
