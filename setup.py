"""Stamps builds with their commit, which sessions record. All else is in pyproject.toml."""

import subprocess
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

STAMP = Path("wsiprof/COMMIT")


def write_stamp(tree: str) -> None:
    if STAMP.exists():
        commit = STAMP.read_text()
    elif Path(".git").exists():
        describe = ["git", "describe", "--always", "--abbrev=40", "--exclude=*", "--dirty"]
        commit = subprocess.run(describe, capture_output=True, text=True, check=False).stdout
    else:
        return
    (tree / STAMP).parent.mkdir(parents=True, exist_ok=True)
    (tree / STAMP).write_text(commit)


class StampedBuild(build_py):
    def run(self) -> None:
        super().run()
        write_stamp(self.build_lib)


class StampedSdist(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        write_stamp(base_dir)


setup(cmdclass={"build_py": StampedBuild, "sdist": StampedSdist})
