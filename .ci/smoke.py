"""A short use of each library, which lowest.py runs at their lowest declared versions."""

import json
from importlib import metadata
from pathlib import Path

import numpy as np
import pynvml
import pytest
from packaging.version import Version

import wsiprof
from wsiprof.probes.stacks import why_no_stacks
from wsiprof.sessions.follower import Follower
from wsiprof.tui.app import ProfilerApp

from lowest import lowest_versions
from support import openslide_tiles, read_embeddings, record, run_cli, stained, write_slide
from vendor_slides import write_dicom


@pytest.fixture(scope="module", autouse=True)
def _own_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoke")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_CONFIG_HOME", str(folder))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="module")
def session():
    """A ViT preset on a list of three slides, each of one tile: JPEG, JPEG 2000 and DICOM."""
    write_slide("é.tiff", stained(224, 224))
    write_slide("b.tiff", stained(224, 224), compression="jpeg2000")
    dicom = write_dicom("series", stained(224, 224))[0]
    rows = f"sample_id;image_path\r\na;é.tiff\r\nb;b.tiff\r\nc;{dicom}\r\n"
    Path("list.csv").write_bytes(rows.encode("cp1252"))
    model = ["--model", "lunit", "--weights", "random", "--device", "cpu", "--batch-size", 1]
    record("s.json", "--manifest", "list.csv", *model, "--min-tissue", 0, "--embeddings", "out")
    return Path("s.json")


def printed(*arguments):
    done = run_cli(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_lowest_versions_are_the_ones_in_use():
    wanted = {name: Version(version) for name, version in lowest_versions().items()}
    assert {name: Version(metadata.version(name)) for name in wanted} == wanted


def test_help():
    assert "record" in printed("--help")
    assert "Which slides" in printed("record", "--help")
    assert "--manifest" not in printed("tune", "--help")


def test_a_preset_saves_the_embeddings_of_a_slide_list(session):
    for name in "abc":
        features, coords, _ = read_embeddings(f"out/{name}.h5")
        assert (features.shape, coords.tolist()) == ((1, 384), [[0, 0]])
        assert np.isfinite(features).all()


def test_read_tiles_gives_openslides_pixels():
    path, coords = write_slide("c.tiff", stained(600, 400)), [(0, 0), (200, 100)]
    ((_, tiles),) = wsiprof.read_tiles(path, coords, 128, workers=0)
    assert np.array_equal(tiles, openslide_tiles(path, coords, 128))


def test_report_and_export(session):
    assert json.loads(printed("report", session, "--json"))["tiles"] == 3
    assert "random weights" in printed("report", session)
    for kind, mark in {"html": "<svg", "perfetto": "traceEvents", "csv": "slide"}.items():
        printed("export", session, "--format", kind, "--out", f"export.{kind}")
        assert mark in Path(f"export.{kind}").read_text()


async def test_a_frame_of_the_tui(session):
    app = ProfilerApp(Follower(session), "dark")
    async with app.run_test(size=(120, 40)) as pilot:
        await pilot.pause(0.5)
        assert "tiles/s" in app.export_screenshot()


def test_a_transformers_model_loads_from_a_file():
    import transformers

    from wsiprof.engine.encoders import transformers_models

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.ViTConfig(num_hidden_layers=1, **sizes)
    transformers.ViTModel(config).save_pretrained("vit")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers_models.huggingface, "read_config", lambda _: config.to_dict())
        model = transformers_models.with_file_weights("vit", "vit/model.safetensors")
    assert model.config.hidden_size == 8


def test_nvml_has_the_functions_that_replace_those_marked_for_removal():
    assert hasattr(pynvml, "nvmlDeviceGetTemperatureV")
    assert hasattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons")


def test_py_spy_dumps_a_stack():
    if "ptrace" in (reason := why_no_stacks() or ""):
        pytest.skip(reason)
    assert not reason
