"""A model's files: from the cache with no request, or else from the Hugging Face Hub.

The libraries are given local paths. Given a hub id they ask the hub even about cached files, and
retry for minutes where it does not answer.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors

from wsiprof.errors import first_line

CONFIG = "config.json"
#: Each in order of preference. Only transformers reads weights that are split into shards.
WHOLE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"
ANY_WEIGHTS = tuple(file + ending for file in WHOLE_WEIGHTS for ending in ("", _INDEX))
_TIMEOUT_SECONDS = 5


class Unavailable(Exception):
    """A model's files cannot be had. The message says why."""


def split(repo: str) -> tuple[str, str | None]:
    """The name and revision of `repo`, which may end in "@revision"."""
    name, _, revision = repo.partition("@")
    return name, revision or None


def _spellings(name: str) -> list[str]:
    """The hub ignores letter case, but its cache keeps a folder for each spelling of a name."""
    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    known = sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in folders)
    return [name, *(other for other in known if other != name and other.lower() == name.lower())]


def _in_cache(repo: str, files: Sequence[str]) -> Iterator[Path]:
    name, revision = split(repo)
    with suppress(errors.HFValidationError, OSError):
        for spelling in _spellings(name):
            for file in files:
                path = hub.try_to_load_from_cache(spelling, file, revision=revision)
                if isinstance(path, str):
                    yield Path(path)


def cached_weights(repo: str, files: Sequence[str] = ANY_WEIGHTS) -> Path | None:
    """The first of `files` that the cache has whole. Its folder is named after its commit."""
    return next(filter(_is_whole, _in_cache(repo, files)), None)


def _is_whole(weights: Path) -> bool:
    """An interrupted download leaves an index without some of its shards."""
    if not weights.name.endswith(_INDEX):
        return True
    try:
        shards = set(json.loads(weights.read_bytes())["weight_map"].values())
    except (OSError, ValueError, KeyError):
        return False
    return all((weights.parent / shard).exists() for shard in shards)


def cached_config(repo: str, file: str = CONFIG) -> Path | None:
    """For preference the one beside the weights, which is of their commit."""
    weights = cached_weights(repo)
    if weights and (beside := weights.with_name(file)).exists():
        return beside
    return next(_in_cache(repo, [file]), None)


def why_unavailable(repo: str, files: Sequence[str] = ANY_WEIGHTS) -> str | None:
    """Why the weights can be had neither from the cache nor from the hub."""
    if cached_weights(repo, files):
        return None
    # A repository whose weights have a name of their own may have no config.
    return _ask(repo, files[0] if len(files) == 1 else CONFIG)


def fetch_weights(repo: str, files: Sequence[str] = WHOLE_WEIGHTS) -> Path:
    """The first of `files` that the cache has, or else the first that the hub has."""
    if path := cached_weights(repo, files):
        return path
    for file in files[:-1]:
        with suppress(errors.EntryNotFoundError):
            return _download(repo, file)
    return _download(repo, files[-1])


def _download(repo: str, file: str) -> Path:
    name, revision = split(repo)
    return Path(hub.hf_hub_download(name, file, revision=revision))


def _ask(repo: str, file: str) -> str | None:
    """One quick question, since a download retries for minutes on a node with no network."""
    name, revision = split(repo)
    if constants.HF_HUB_OFFLINE:
        return f"offline mode is on (HF_HUB_OFFLINE) and {name} is not in the cache"
    try:
        url = hub.hf_hub_url(name, file, revision=revision)
        hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The client's errors have no common base across its versions.
        return _refusal(repo, error) or f"the hub cannot be reached ({first_line(error)[:80]})"
    return None


def fetch_config(repo: str, file: str = CONFIG) -> Path:
    """One of a model's JSON files, from the cache if it is there."""
    if path := cached_config(repo, file):
        return path
    if _known_to_lack(repo, file):
        raise Unavailable(f"{split(repo)[0]} has no {file}")
    if reason := _ask(repo, file):
        raise Unavailable(reason)
    try:
        return _download(repo, file)
    except Exception as error:
        raise Unavailable(f"cannot read its {file}: {explain(repo, error)}") from None


def _known_to_lack(repo: str, file: str) -> bool:
    """Whether the cache records that the commit of its weights has no such file."""
    weights = cached_weights(repo)
    if weights is None:
        return False
    return (weights.parents[2] / ".no_exist" / weights.parent.name / file).exists()


def read_config(repo: str, file: str = CONFIG) -> dict[str, Any]:
    path = fetch_config(repo, file)
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise Unavailable(f"cannot read its {file}: {first_line(error)}") from None


def explain(repo: str | None, error: BaseException) -> str:
    """Why a library failed to fetch or load a model."""
    return (_refusal(repo, error) if repo else None) or first_line(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _refusal(repo: str, error: BaseException) -> str | None:
    """What the hub answered. A download calls a 403 a connection error, so causes count too."""
    name, revision = split(repo)
    for cause in _causes(error):
        if isinstance(cause, errors.HFValidationError):
            return f"{name!r} is not a hub id, which is OWNER/NAME"
        response = getattr(cause, "response", None)
        if response is None:
            continue
        status, code = response.status_code, response.headers.get("X-Error-Code")
        if code == "GatedRepo":
            return f"{name} is gated: ask for access on its hub page, then run `hf auth login`"
        if code == "RevisionNotFound":
            return f"{name} has no revision {revision or 'main'}"
        if code == "EntryNotFound":
            return f"{name} has no {str(response.url).rpartition('/')[2]}"
        if "Invalid credentials" in response.headers.get("X-Error-Message", ""):
            return "the hub rejects your token: run `hf auth login`, or correct HF_TOKEN"
        # The hub answers 401 for a missing model, so as not to give private ones away.
        if status in (401, 404):
            return f"{name} does not exist on the hub, or is private (HTTP {status})"
        if status == 403:
            return (
                f"access to {name} was refused (HTTP 403): it is gated and your token may not"
                " read it, or a proxy blocks it"
            )
        if status >= 400:
            return f"the hub is failing or busy (HTTP {status})"
    return None
