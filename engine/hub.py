"""Asking the Hugging Face Hub about a model, briefly."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from wsiprof.errors import first_line

PREFIX = "hf-hub:"
CONFIG = "config.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json")
_TIMEOUT_SECONDS = 5


class Unavailable(Exception):
    """A model's files cannot be had. The message says why."""


def split(repo: str) -> tuple[str, str | None]:
    """The name and revision of `repo`, which may end in "@revision"."""
    name, _, revision = repo.partition("@")
    return name, revision or None


def _cached(repo: str, file: str) -> Path | None:
    name, revision = split(repo)
    try:
        path = hub.try_to_load_from_cache(name, file, revision=revision)
    except errors.HFValidationError:
        return None
    return Path(path) if isinstance(path, str) else None


def cached_revision(repo: str) -> str | None:
    """The commit of the weights in the local cache."""
    return next((path.parent.name for file in _WEIGHT_FILES if (path := _cached(repo, file))), None)


def why_unavailable(repo: str) -> str | None:
    """Why the weights can be had neither from the cache nor from the hub."""
    return None if cached_revision(repo) else _ask(repo, CONFIG)


def _ask(repo: str, file: str) -> str | None:
    """One quick question, since a download retries for minutes on a node with no network."""
    name, revision = split(repo)
    if hub.constants.HF_HUB_OFFLINE:
        return f"offline mode is on (HF_HUB_OFFLINE) and {name} is not in the cache"
    try:
        url = hub.hf_hub_url(name, file, revision=revision)
        hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The client's errors have no common base across its versions.
        return _refusal(repo, error) or f"the hub cannot be reached ({first_line(error)[:80]})"
    return None


def read_config(repo: str, file: str = CONFIG) -> dict[str, Any]:
    """One of a model's JSON files, from the cache if it is there."""
    name, revision = split(repo)
    path = _cached(repo, file)
    if path is None and (reason := _ask(repo, file)):
        raise Unavailable(reason)
    try:
        path = path or Path(hub.hf_hub_download(name, file, revision=revision))
        return dict(json.loads(path.read_bytes()))
    except Exception as error:
        raise Unavailable(f"cannot read its {file}: {explain(repo, error)}") from None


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
