"""Fills Hugging Face's cache with a checkpoint, for the demo and the tests."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

_SHARDS = "model.safetensors.index.json"
_OPTIONAL = (
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "chat_template.jinja", "model.safetensors"),
)


def download(model: str) -> None:
    """It asks for files by name, since some mirrors cannot list a commit's files, as
    `snapshot_download` needs. vLLM fetches whatever else a model has."""
    try:
        if not Path(model).exists():
            _fetch_files(model)
    except Exception as error:  # The Hub's errors have no base class of their own.
        raise RuntimeError(f"Cannot fetch {model}: {error}") from None


def _fetch_files(model: str) -> None:
    """Offline, a file that is not cached looks like one that the model lacks. If the
    model needs it, vLLM says so."""
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    fetch = partial(hf_hub_download, model, revision=HfApi().resolve_revision(model))
    fetch("config.json")
    for name in _OPTIONAL:
        with suppress(EntryNotFoundError):
            fetch(name)
    try:
        index = Path(fetch(_SHARDS))
    except EntryNotFoundError:
        return
    for shard in sorted({*json.loads(index.read_bytes())["weight_map"].values()}):
        fetch(shard)
