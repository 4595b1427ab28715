"""Where a slide's embeddings go."""

from pathlib import Path

#: Subfolders, so that nothing which reads the folder's own files meets one of these.
PARTIAL, OUTDATED = "partial", "outdated"


def file_path(folder: str | Path, slide_id: str, subfolder: str = "") -> Path:
    return Path(folder, subfolder, f"{slide_id}.h5")


def files_in(folder: str | Path) -> list[Path]:
    return sorted(Path(folder).glob("[!.]*.h5"))


def set_aside(path: Path, subfolder: str = OUTDATED) -> None:
    (path.parent / subfolder).mkdir(exist_ok=True)
    path.replace(path.parent / subfolder / path.name)
