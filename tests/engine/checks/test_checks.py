"""The checks that come before saving: against another tool's features, and against fp32."""

from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import other_tools
import pytest
import torch
from other_tools import Brittle, Dots, Larger, features_of, stamps_features, write_hdf5

from wsiprof.engine.checks.precision import PrecisionChoice
from wsiprof.engine.checks.tool_features import check_features
from wsiprof.engine.encoders.load import Encoder
from wsiprof.engine.execution.network import Network
from wsiprof.engine.outputs.folder import EmbeddingsFolder
from wsiprof.engine.outputs.hdf5 import Hdf5Layout
from wsiprof.errors import InputError, RunError
from wsiprof.events import RunClock
from wsiprof.events.facts import Transform
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.presets import IMAGENET, Normalisation
from wsiprof.protocol import ToolFile
from wsiprof.settings import Settings

from support import needs_gpu, read_embeddings, record, stained

INSIDE, AT_THE_EDGE = [[0, 0], [256, 512], [1024, 256]], [[0, 0], [1900, 1400]]
TILES = stained(224, 448).reshape(2, 224, 224, 3)


def choice_of(model, precision="fp32", key=None, via=None, **settings):
    transform = Transform(size=224, as_pillow=True, via=via, **vars(IMAGENET))
    encoder = Encoder(model, None, transform, torch.contiguous_format, None, False)
    network, told = Network(encoder, torch.device("cpu"), precision, key), []
    return PrecisionChoice(Settings(**settings), network, RunClock(), told.append), told


def check(slide, coords, features, model=None, precision="fp32", patch_size=256):
    write_hdf5("theirs/tissue.h5", features=features, coords=coords)
    choice, told = choice_of(model or Dots(), precision, patch_size=patch_size)
    choice.settings, choice.is_open = replace(choice.settings, precision=precision), False
    file = ToolFile(0, SlideEntry(str(slide), "tissue"), "theirs/tissue.h5")
    check_features(choice, [file], told.append)
    return told


def test_the_same_features_pass(slide):
    [checked] = check(slide, INSIDE, features_of(slide, INSIDE, 256))
    assert (checked.tiles, checked.folder) == (3, "theirs") and checked.least_cosine > 0.99999


@pytest.mark.parametrize(
    ("coords", "theirs", "steps"),
    [
        (INSIDE, {"to": 256}, ["crop (theirs is --crop 0.875)"]),
        (INSIDE, {"method": "bicubic"}, ["interpolation (theirs is --interpolation bicubic)"]),
        (AT_THE_EDGE, {}, ["fill (unscanned pixels are black"]),
        (INSIDE, {"stats": Normalisation((0.5,) * 3, (0.5,) * 3)}, ["normalisation (theirs"]),
        (AT_THE_EDGE, {"to": 256}, ["fill", "crop"]),
    ],
)
def test_a_difference_is_traced_to_its_steps(slide, coords, theirs, steps):
    with pytest.raises(RunError) as refusal:
        check(slide, coords, features_of(slide, coords, 256, **theirs))
    reasons = str(refusal.value).partition("It is explained by")[2]
    assert all(f"the {step}" in reasons for step in steps) and reasons.count("(") == len(steps)


@pytest.mark.parametrize(("microns", "extent"), [(300, 600), (150.2, 301)])
def test_stamps_micrometres_are_converted_and_its_edge_tiles_checked(slide, microns, extent):
    cells, across = np.array([[0, 0], [2, 1], [2047 // extent, 1]]), 1024 // extent
    stated = cells // across * across * extent / 2 + cells % across * microns
    features = stamps_features(slide, cells * extent, extent)
    write_hdf5("tissue.h5", feats=features, coords=stated.astype(np.float32))
    with h5py.File("tissue.h5", "a") as file:
        file.attrs.update(unit="um", tile_size_um=microns)
    choice, told = choice_of(Dots(), via=224, like="stamp", mpp=microns / 224, patch_size=224)
    check_features(
        choice, [ToolFile(0, SlideEntry(str(slide), "tissue"), "tissue.h5")], told.append
    )
    assert told[0].tiles == 3 and told[0].least_cosine > 0.99999


def test_our_own_rounding_is_told_from_other_weights_and_other_tiles(slide):
    features = features_of(slide, INSIDE, 256)
    with pytest.raises(RunError, match=r"explained by the precision \(fp16\)"):
        check(slide, INSIDE, features, Brittle(), "fp16")
    with pytest.raises(RunError, match="No crop, interpolation"):
        check(slide, INSIDE, features[:, ::-1])
    with pytest.raises(RunError, match="100 features a tile"):
        check(slide, INSIDE, features[:, :100])
    row = [[x, 0] for x in range(0, 1280, 128)]
    with pytest.raises(RunError, match="seem to be 128 px at level 0, and this run's are 256"):
        check(slide, row, features_of(slide, row, 128))


@pytest.mark.parametrize(
    ("model", "recorded", "given", "chosen", "notice"),
    [
        (Dots, set(), None, "fp16", None),
        (Brittle, set(), None, "autocast-fp16", "as fp16 gave a cosine of 0.9"),
        (Dots, {"fp32"}, None, "fp32", "as its folder's other files are"),
        (Brittle, {"fp16", "fp32"}, None, "fp16", "a cosine of only 0.9"),
        (Brittle, set(), "fp16", "fp16", "a cosine of only 0.9"),
    ],
)
def test_a_default_precision_gives_way_unless_its_folder_has_it(
    model, recorded, given, chosen, notice
):
    choice, told = choice_of(model(), "fp16")
    choice = PrecisionChoice(Settings(precision=given), choice.network, RunClock(), told.append)
    least = choice.choose(TILES, recorded)
    choice.report()
    notices = [event.message for event in told if hasattr(event, "message")]
    assert choice.network.precision == chosen and (least is None) == (chosen == "fp32")
    assert notice in notices[0] if notice else not notices


def test_a_model_that_runs_only_in_16_bits_goes_unchecked():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 224), torch.nn.Flatten())
    model.register_forward_pre_hook(lambda _, given: given[0].bfloat16())
    choice, told = choice_of(model, "bf16", like="trident")
    assert choice.choose(TILES, set()) is None and "fails in fp32" in told[0].message
    assert choice.network.embed(TILES).shape == (2, 4)


def test_casting_back_restores_the_weights_and_autocast_rounds_as_torch_does():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 56, 56), torch.nn.Flatten())
    network = choice_of(model)[0].network
    exact = network.embed(TILES)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = network.embed(TILES)
    network.encoder = replace(network.encoder, from_timm=True)
    for precision, expected in (("autocast-bf16", rounded), ("fp32", exact)):
        network.cast("bf16"), network.cast(precision)
        assert (network.embed(TILES) == expected).all()
    assert (exact != rounded).any()


def test_a_task_finds_the_precision_that_another_has_chosen():
    undecided = EmbeddingsFolder("out", Hdf5Layout(), {})
    other = EmbeddingsFolder("out", Hdf5Layout(), {"--precision": "autocast-fp16"})
    assert undecided.precisions() == {"autocast-fp16"}
    other.close(), undecided.close()


def test_a_model_with_several_outputs_lists_them():
    for key in (None, "tokens"):
        with pytest.raises(InputError, match=r"--output-key.*size, dots \(2, 588\)"):
            choice_of(Larger(), key=key)[0].network.feature_width()


@needs_gpu
def test_a_gpu_run_falls_back_to_autocast_and_later_runs_follow(slide, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(other_tools.__file__).parent), prepend=":")
    Path("later.tiff").symlink_to(slide)
    flags = "--model", "other_tools:Brittle", "--embeddings", "out"
    for path, reason in ((slide, "as fp16 gave"), ("later.tiff", "as its folder's")):
        summary = record("s.json", "--slide", path, *flags, "--resume").summary
        features, _, stated = read_embeddings(summary["embeddings"][0])
        assert stated["precision"] == "autocast-fp16" and stated["fp32_cosine"] > 0.999
        assert (
            any(reason in notice for notice in summary["notices"]) and np.isfinite(features).all()
        )
