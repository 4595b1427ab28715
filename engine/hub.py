"""Asking the Hugging Face Hub about a model, briefly."""

from pathlib import Path

import huggingface_hub as hub

from wsiprof.errors import first_line

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_TIMEOUT_SECONDS = 5


def cached_revision(repo: str) -> str | None:
    """The commit of the weights in the local cache. `repo` may end in "@revision"."""
    name, _, revision = repo.partition("@")
    for file in _WEIGHT_FILES:
        path = hub.try_to_load_from_cache(name, file, revision=revision or None)
        if isinstance(path, str):
            return Path(path).parent.name
    return None


def why_unavailable(repo: str) -> str | None:
    """One quick question, since a download retries for minutes on a node with no network."""
    name, _, revision = repo.partition("@")
    try:
        if cached_revision(repo) is None:
            url = hub.hf_hub_url(name, "config.json", revision=revision or None)
            hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The client's errors have no common base across its versions.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            return f"the hub refused access to {name} (HTTP {status}); it may be gated or misspelt"
        if status == 404:
            return f"the hub has no timm model {name}"
        return f"the hub cannot be reached ({first_line(error)[:80]})"
    return None
