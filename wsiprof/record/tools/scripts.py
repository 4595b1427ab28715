"""What is known of the command lines of CLAM's and TRIDENT's scripts, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Script:
    """`defaults` has the options that matter. With any of `other_work`, the features differ.

    An option that is not listed at all shows that the script has been edited.
    """

    tool: Literal["clam", "trident"]
    defaults: Mapping[str, str]
    harmless: str
    other_work: str = ""

    def parse(self, words: Sequence[str]) -> dict[str, list[str]] | None:
        """The values of each option, as argparse takes them. None where they are in doubt."""
        known = [*self.defaults, *self.harmless.split(), *self.other_work.split()]
        options = {name: [value] for name, value in self.defaults.items() if value}
        values: list[str] | None = None
        for word in words:
            if word.startswith("--"):
                start, equals, value = word[2:].partition("=")
                names = [start] if start in known else [n for n in known if n.startswith(start)]
                if len(names) != 1 or names[0] in self.other_work.split():
                    return None
                values = options[names[0]] = [value] if equals else []
            elif values is None:
                return None
            else:
                values.append(word)
        return options


_TRIDENT_HARMLESS = (
    "batch_size custom_mpp_keys segmenter seg_conf_thresh remove_holes remove_artifacts"
    " remove_penmarks dump_patches dump_patches_max dump_patches_format dump_patches_jpeg_quality"
)
_TRIDENT_DEFAULTS = {
    **{"job_dir": "", "patch_encoder": "conch_v15", "reader_type": "openslide"},
    **{"mag": "20", "overlap": "0", "gpu": "0"},
}

#: By file name.
SCRIPTS = {
    "extract_features_fp.py": Script(
        "clam",
        {
            **dict.fromkeys(("data_h5_dir", "data_slide_dir", "csv_path", "feat_dir"), ""),
            **{"slide_ext": ".svs", "model_name": "resnet50_trunc", "target_patch_size": "224"},
        },
        harmless="batch_size no_auto_skip",
    ),
    "run_batch_of_slides.py": Script(
        "trident",
        {
            **dict.fromkeys(("wsi_dir", "wsi_ext", "custom_list_of_wsis", "search_nested"), ""),
            **dict.fromkeys(("wsi_cache", "coords_dir", "patch_encoder_ckpt_path", "gpus"), ""),
            **{"task": "seg", "patch_size": "512", **_TRIDENT_DEFAULTS},
        },
        harmless=f"{_TRIDENT_HARMLESS} skip_errors clear_dead_locks dead_lock_max_age_hours"
        " max_workers cache_batch_size seg_batch_size feat_batch_size min_tissue_proportion",
        other_work="patch_encoder_img_size slide_encoder",
    ),
    "run_single_slide.py": Script(
        "trident",
        {"slide_path": "", "patch_size": "256", **_TRIDENT_DEFAULTS},
        harmless=_TRIDENT_HARMLESS,
        other_work="patch_encoder_img_size",
    ),
}

#: By CLAM's name for an encoder, the variable that holds its checkpoint.
CLAM_CHECKPOINTS = {"uni_v1": "UNI_CKPT_PATH"}
#: Beside TRIDENT's scripts. A relative path in that list counts from that folder.
TRIDENT_CHECKPOINTS = "trident/patch_encoder_models/local_ckpts.json"
TRIDENT_MODEL_ZOO = "trident/patch_encoder_models/model_zoo"
#: What TRIDENT takes for a slide, unless it is given --wsi_ext.
TRIDENT_ENDINGS = (
    *(".svs", ".tif", ".tiff", ".ndpi", ".scn", ".mrxs", ".bif", ".czi", ".vms", ".vmu"),
    *(".svslide", ".dcm", ".png", ".jpg", ".jpeg"),
)
#: These choose the job's GPU and its downloaded weights, and will do so for wsiprof.
VARIABLES = ("CUDA_VISIBLE_DEVICES", "HF_HOME", "HF_HUB_CACHE")
