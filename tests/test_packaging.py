import compileall
import os
import shutil
import subprocess
import sys
import zipfile

import wsiprof

from support import ROOT

SOURCES = {
    "wsiprof": "wsiprof",
    **{name: f"wsiprof/{name}" for name in ("engine", "tui", "themes")},
}


def test_the_wheel_holds_the_whole_tree_and_runs_the_demo_outside_it(tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    hidden = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=hidden)
    # By way of the sdist, so that it is tested too.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site)
    assert packed == {
        f"{package}/{path.relative_to(checkout / folder)}"
        for folder, package in SOURCES.items()
        for path in (checkout / folder).rglob("*")
        if path.is_file()
    }

    compileall.compile_dir(site, quiet=1)  # As pip would, or each process compiles it anew.
    env = os.environ | {
        "PYTHONPATH": str(site),
        "XDG_CACHE_HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
    }
    where = subprocess.check_output(
        [sys.executable, "-c", "import wsiprof; print(wsiprof)"], env=env
    )
    assert bytes(site) in where
    demo = [sys.executable, "-m", "wsiprof", "demo", "--duration", "1", "--out", "demo.json"]
    demo += ["--model", "test_resnet"]
    done = subprocess.run(demo, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "synthetic slide, random weights" in done.stdout
    assert wsiprof.load("demo.json").summary["tiles"] > 0
