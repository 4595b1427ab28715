"""Recognising CLAM's and TRIDENT's jobs, from a command line and real folders."""

import json
import shlex
import sys
import time
from pathlib import Path

import pytest

from wsiprof.events.command import ToolJob
from wsiprof.probes.job_family import Invocation
from wsiprof.record.tools.jobs import Doubt, NotYet, recognise

from support import run_cli

CLAM = (
    "extract_features_fp.py --data_h5_dir h5 --data_slide_dir wsi --csv_path a.csv --feat_dir out"
)
TRIDENT = "T/run_batch_of_slides.py --task all --wsi_dir wsi --job_dir job"
SINGLE = "T/run_single_slide.py --slide_path wsi/a.svs --job_dir job"
CHECKPOINTS = "T/trident/patch_encoder_models"


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def here(name):
    return str(Path.cwd() / name)


@pytest.fixture(autouse=True)
def lab():
    touch("h5/patches/a.h5", "wsi/a.svs", "wsi/b.ndpi", "a.csv", "uni.bin")
    for folder in ("20x_512px_0px", "2.5x_256px_64px", "20x_256px_0px", "20x_256px_64px"):
        configs = (f"_config_feats_{name}.json" for name in ("conch_v15", "uni_v1", "musk"))
        touch(*(f"job/{folder}_overlap/{name}" for name in ("patches/a_patches.h5", *configs)))
    touch(f"{CHECKPOINTS}/model_zoo/uni.bin")
    Path(CHECKPOINTS, "local_ckpts.json").write_text('{"uni_v1": "uni.bin", "conch_v15": ""}')


def job_of(command, started=0, **variables):
    words = ["python", "-u", *shlex.split(command)]
    return recognise(Invocation(words, here(""), variables, started), {"HF_HOME": "/hub"})


def test_clam_with_abbreviations_its_checkpoint_and_its_gpu():
    command = f"{CLAM} --model=uni_v1 --no_auto --feat 'wsi/../my features' --target_patch_size 224"
    assert job_of(
        command, UNI_CKPT_PATH="uni.bin", CUDA_VISIBLE_DEVICES="3", HF_HOME="/hub", TOKEN="x"
    ) == ToolJob(
        tool="clam",
        model="uni",
        weights=here("uni.bin"),
        slides=here("wsi"),
        manifest=here("a.csv"),
        coords=here("h5/patches"),
        embeddings=here("my features"),
        variables=(("CUDA_VISIBLE_DEVICES", "3"),),
    )


def test_trident_with_its_defaults():
    assert job_of(TRIDENT) == ToolJob(
        tool="trident",
        model="conch-v1.5",
        slides=here("wsi"),
        coords=here("job/20x_512px_0px_overlap/patches"),
        embeddings=here("job"),
        gpus=(0,),
    )


def test_trident_with_a_list_other_tiles_and_several_gpus():
    options = "--mag 2.50 --patch_s 256 --overlap=64 --gpu 3 --gpus 1 2 1 --custom_list a.csv"
    job = job_of(f"{TRIDENT} {options} --patch_encoder uni_v1")
    assert job.coords == here("job/2.5x_256px_64px_overlap/patches")
    assert (job.manifest, job.gpus) == (here("a.csv"), (1, 2))
    assert job.weights == here(f"{CHECKPOINTS}/model_zoo/uni.bin")
    assert job_of(f"{TRIDENT} --patch_encoder_ckpt_path uni.bin").weights == here("uni.bin")


def test_tridents_script_for_one_slide():
    job = job_of(f"{SINGLE} --gpu 1")
    assert (job.slides, job.gpus) == (here("wsi/a.svs"), (1,))
    assert job.coords == here("job/20x_256px_0px_overlap/patches")


def test_slides_that_trident_leaves_out_are_left_out():
    assert job_of(f"{TRIDENT} --wsi_ext .SVS").endings == (".svs",)
    touch("wsi/old/c.svs")
    assert job_of(TRIDENT).endings == (".ndpi", ".svs")
    assert job_of(f"{TRIDENT} --search_nested").endings == ()


@pytest.mark.parametrize(
    "command",
    [
        CLAM.replace("_fp", ""),
        f"{CLAM} --model_name conch_v1",
        f"{CLAM} --model_name uni_v1",
        f"{CLAM} --target_patch_size 256",
        f"{CLAM} --stain_norm",
        f"{CLAM} --slide_ext .ome.tiff",
        f"{CLAM} --data_h5_dir wsi",
        f"{CLAM} --feat_dir 'a\nb'",
        f"{TRIDENT} --task seg",
        f"{TRIDENT} --patch_encoder musk",
        f"{TRIDENT} --patch_encoder_img 512",
        f"{TRIDENT} --slide_encoder titan",
        f"{TRIDENT} --wsi_cache cache",
        f"{TRIDENT} --coords_dir mine",
        f"{TRIDENT} --reader_type image",
        f"{TRIDENT} --search_nested --wsi_ext .svs",
        TRIDENT.removeprefix("T/"),
        f"{SINGLE} --overlap 64",
    ],
)
def test_other_work_is_not_recognised(command):
    with pytest.raises(Doubt) as raised:
        job_of(command)
    assert raised.type is Doubt


def test_trident_must_have_come_to_its_features_in_this_run():
    with pytest.raises(NotYet):
        job_of(f"{TRIDENT} --mag 10")
    with pytest.raises(NotYet):
        job_of(TRIDENT, started=time.time() + 60)


def test_a_tool_is_recognised_inside_a_shell_script_that_moves():
    Path("T/extract_features_fp.py").write_text(
        "import time, wsiprof\n"
        "for _ in range(100):\n"
        "    with wsiprof.stage('loader_wait'): pass\n"
        "    with wsiprof.stage('forward', tiles=1): time.sleep(0.02)\n"
        "    if 'tool_recognised' in open('../s.json').read(): break\n"
    )
    paths = "--data_h5_dir ../h5 --data_slide_dir ../wsi --csv_path ../a.csv --feat_dir out"
    script = f"cd T; {sys.executable} extract_features_fp.py {paths}; true"
    assert run_cli("run", "--out", "s.json", "--", "sh", "-c", script).returncode == 0
    events = json.loads(Path("s.json").read_text())["events"]
    [job] = [event["job"] for event in events if event["kind"] == "tool_recognised"]
    assert job["model"] == "clam-resnet50"
    assert (job["coords"], job["embeddings"]) == (here("h5/patches"), here("T/out"))
