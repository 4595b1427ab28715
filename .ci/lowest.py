"""Run smoke.py with each library at its lowest declared version: lowest.py FOLDER [PYTEST ARGS]

The libraries go into a second virtual environment in FOLDER. It can also see the packages of the
first, behind its own, so pip finds torch installed and does not download it again.
"""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
SMOKE = ".ci/smoke.py"


def lowest_versions() -> dict[str, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["transformers"]]
    versions = {}
    for requirement in map(Requirement, declared):
        (bound,) = [each.version for each in requirement.specifier if each.operator == ">="]
        versions[requirement.name] = bound
    del versions["torch"]
    return versions


def main(folder: Path, arguments: list[str]) -> int:
    python, installed = folder / "bin" / "python", folder / "pins.txt"
    pins = [f"{name}=={version}" for name, version in lowest_versions().items()]
    if not installed.exists() or installed.read_text().split() != pins:
        venv.create(folder, clear=True, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "behind.pth").write_text(sysconfig.get_path("purelib"))
        pip = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        subprocess.run([*pip, *pins], check=True)
        installed.write_text("\n".join(pins))
    # A newer library behind an older one may announce a plugin that the older one lacks.
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    pytest = [python, "-m", "pytest", "-p", "asyncio", "-p", "timeout", *(arguments or [SMOKE])]
    return subprocess.run(pytest, cwd=ROOT, env=env).returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute(), sys.argv[2:]))
