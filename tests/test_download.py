"""The one way in which the demo and the tests fetch a model."""

from pathlib import Path

import huggingface_hub
import pytest
from support.models import DRAFT

from vllm_ssd.measure import download


def test_an_empty_cache_fills_from_a_mirror_that_lists_nothing(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("Some mirrors cannot list a commit's files.")

    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    # The weights would only make this slower.
    monkeypatch.setattr(download, "_OPTIONAL", ("tokenizer_config.json", "absent.json"))
    download.download(DRAFT)
    for name in ("config.json", "tokenizer_config.json"):
        found = huggingface_hub.try_to_load_from_cache(DRAFT, name)
        assert Path(found).is_relative_to(tmp_path)


def test_with_no_hub_and_no_cache_the_model_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(RuntimeError, match=f"Cannot fetch {DRAFT}"):
        download.download(DRAFT)
