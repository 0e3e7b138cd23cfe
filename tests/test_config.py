"""What happens as vLLM builds its config, before any model is loaded."""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.engines import ssd
from support.heads import save_head, save_target
from support.versions import since_0_36

from vllm_ssd import plugin
from vllm_ssd.compat import versions

RATIO = {"verify": "ratio"}


@pytest.fixture
def caplog_of_ssd(caplog, monkeypatch):
    """vLLM's loggers do not pass their records on to pytest's."""
    monkeypatch.setattr(logging.getLogger("vllm.ssd"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "vllm.ssd")
    return caplog


def configure(model, spec, **args):
    from vllm.engine.arg_utils import EngineArgs

    args = {"max_model_len": 256, "dtype": "bfloat16"} | args
    return EngineArgs(model, speculative_config=spec, **args).create_engine_config()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"speculator_options": {"budget": 0}}, "'budget'.*1 to 256"),
        ({"budget": 16}, 'one level down: "speculator_options": {"budget": 16}'),
        ({"speculator_options": {"depth": 2}}, "'depth'.*it is for a head"),
        ({"dspark_draft_topk": 8}, "it is for a head"),
        ({"prefill_context_kv_only": True}, "it is for a head"),
        ({"model": "ngram"}, "'ngram' is a method"),
        ({"rejection_sample_method": "block"}, "rejection_sample_method='block'"),
        ({"draft_sample_method": "probabilistic"}, "draft_sample_method"),
        (
            {"enable_adaptive_verification": True, "speculator_options": RATIO},
            "would bias the ratio test",
        ),
        ({"draft_tensor_parallel_size": 2}, "one device"),
        ({"prompt_lookup_max": 3}, "ngram"),
        ({"suffix_decoding_max_tree_depth": 8}, "belongs to the method 'suffix'"),
        ({"parallel_drafting": True}, '"ssd" does not support parallel_drafting'),
    ],
)
def test_refused_options(tiny, change, message):
    with pytest.raises(ValueError, match=message):
        configure(tiny("llama"), ssd(tiny("llama")) | change)


@pytest.mark.parametrize(
    ("options", "k"), [({}, 15), ({"fallback": "wait"}, 5), (RATIO, 5)]
)
def test_k_is_optional(tiny, options, k):
    spec = ssd(tiny("llama"), None, options)
    assert configure(tiny("llama"), spec).num_speculative_tokens == k


LORA = {"enable_lora": True, "max_num_seqs": 256, "max_num_batched_tokens": 2048}


def test_the_default_k_shrinks_to_fit_and_a_given_one_does_not(tiny, caplog_of_ssd):
    model = tiny("qwen3")
    assert configure(model, ssd(model, None), **LORA).num_speculative_tokens == 7
    assert "from 15 to 7" in caplog_of_ssd.text
    small = {"max_num_batched_tokens": 8, "max_num_seqs": 2}
    assert configure(model, ssd(model, None), **small).num_speculative_tokens == 7
    with pytest.raises(ValueError, match="decreasing num_speculative_tokens"):
        configure(model, ssd(model, 15), **LORA)


def test_a_heads_depth_shrinks_with_the_default_k(tiny, tmp_path):
    head = save_head("eagle3", tmp_path / "head")
    args = LORA | {"max_num_batched_tokens": 1024}
    config = configure(tiny("qwen3"), ssd(head, None), **args)
    assert config.num_speculative_tokens == config.num_lookahead_tokens == 3


def test_relaxed_acceptance_says_that_it_is_lossy(tiny, monkeypatch):
    from vllm_ssd.config import checks

    said = []
    monkeypatch.setattr(checks.logger, "warning", lambda text, *_: said.append(text))
    configure(tiny("llama"), ssd(tiny("llama")))
    assert not said
    configure(tiny("llama"), ssd(tiny("llama"), options={"accept_top_k": 2}))
    assert "lossy" in said[0]


class TheirScheduler:
    pass


def test_only_the_auto_fallback_takes_over_the_draft_length(tiny):
    from vllm_ssd.worker.scheduler import scheduler_class

    def parts(spec, **args):
        config = configure(tiny("llama"), spec, async_scheduling=False, **args)
        return {one.__name__ for one in scheduler_class(config).__mro__}

    auto, always = ssd(tiny("llama")), {"StampsRequests", "TrimsDrafts"}
    assert parts(auto) > always | {"SteersWidth"}
    theirs = parts(auto, scheduler_cls=TheirScheduler)
    assert theirs > always | {"SteersWidth", "TheirScheduler"}
    schedule = {"num_speculative_tokens_per_batch_size": [(1, 8, 2)]}
    for spec in (ssd(tiny("llama"), options={"fallback": "wait"}), auto | schedule):
        assert parts(spec) & (always | {"SteersWidth"}) == always
    assert configure(tiny("llama"), None).scheduler_config.scheduler_cls is None


def test_each_length_gets_cuda_graphs_at_every_batch_size(tiny):
    for fallback, lengths in (("auto", (1, 2, 4, 5)), ("wait", (5,))):
        spec = ssd(tiny("llama"), options={"fallback": fallback})
        config = configure(tiny("llama"), spec, max_num_seqs=2)
        assert config.get_decode_cudagraph_query_lens(5) == dict.fromkeys(lengths, 2)


def test_a_kv_connector_is_not_told_to_expect_a_draft_models_kv(tiny):
    spec = configure(tiny("qwen3"), ssd(tiny("qwen3"))).speculative_config
    assert not spec.speculator_config.projects_context_kv


def test_trace_replay_is_refused(tiny):
    with pytest.raises(ValueError, match="enable_trace_replay"):
        configure(tiny("llama"), ssd(tiny("llama")), enable_trace_replay=True)


def test_pipeline_stages_need_async_scheduling(tiny):
    from vllm_ssd.config.checks import check_engine

    pair, stages = (tiny("qwen3"), ssd(tiny("qwen3"))), {"pipeline_parallel_size": 2}
    stages["distributed_executor_backend"] = "mp"
    check_engine(configure(*pair, **stages))
    with pytest.raises(ValueError, match="needs async scheduling"):
        check_engine(configure(*pair, **stages, async_scheduling=False))


def edited(source, folder, name, edit):
    path = Path(shutil.copytree(source, folder / "edited"))
    content = json.loads((path / name).read_text())
    edit(content)
    (path / name).write_text(json.dumps(content))
    return str(path)


def test_another_tokenizer_is_refused(tiny, tmp_path):
    def swap(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        a, b = (token for token, index in vocab.items() if index in (500, 900))
        vocab[a], vocab[b] = vocab[b], vocab[a]

    draft = edited(tiny("llama"), tmp_path, "tokenizer.json", swap)
    with pytest.raises(ValueError, match=f"id 500 .*{tiny('llama')}.*{draft}"):
        configure(tiny("llama"), ssd(draft))


@pytest.mark.parametrize(
    ("config", "architecture"),
    [("MambaConfig", "MambaForCausalLM"), ("Qwen3_5TextConfig", "Qwen3_5ForCausalLM")],
)
def test_a_recurrent_draft_is_refused(tiny, tmp_path, config, architecture):
    import transformers

    config = getattr(transformers, config)(architectures=[architecture])
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="cannot be branched"):
        configure(tiny("llama"), ssd(str(tmp_path)))


@pytest.mark.parametrize(
    ("family", "k", "options", "depth"),
    [
        ("eagle3", None, {}, 4),
        ("eagle3", 2, {}, 2),
        ("eagle", None, {"depth": 6}, 6),
        ("dflash", None, {}, 7),
        ("dspark", None, {}, 8),
        ("dspark", 5, {}, 5),
    ],
)
def test_a_head_is_known_by_its_checkpoint(tiny, tmp_path, family, k, options, depth):
    head = save_head(family, tmp_path / "head", block_size=8)
    config = configure(tiny("qwen3"), ssd(head, k, options))
    spec = config.speculative_config
    assert (spec.method, spec.ssd_depth) == (family, depth)
    assert config.num_speculative_tokens == (k or 15)
    assert config.num_lookahead_tokens == depth + (family == "dflash")


def test_a_head_that_looks_like_a_model_can_be_named(tiny):
    spec = ssd(tiny("llama"), options={"head": "eagle"})
    assert configure(tiny("llama"), spec).speculative_config.method == "eagle"


def test_a_targets_mtp_layers_draft_unless_matches_are_asked_for(tiny, tmp_path):
    target = save_target(tiny("qwen2"), tmp_path / "target", mtp=True)
    for options, method in (({}, "mtp"), ({"head": "suffix"}, "suffix")):
        spec = configure(target, ssd(None, options=options)).speculative_config
        assert spec.method == method


def test_another_models_mtp_layers_must_be_asked_for(tiny, tmp_path):
    other = save_target(tiny("qwen2"), tmp_path / "other", mtp=True)
    with pytest.raises(ValueError, match=r'only the MTP layers.*"head": "mtp"'):
        configure(tiny("qwen2"), ssd(other))
    spec = ssd(other, options={"head": "mtp"})
    assert configure(tiny("qwen2"), spec).speculative_config.method == "mtp"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"speculator_options": {"budget": 8}}, "'budget'] is for a standalone"),
        ({"speculator_options": RATIO}, r"'verify'.*a head \(eagle3\)"),
        ({"speculator_options": {"depth": 5}}, "at most num_speculative_tokens=4"),
        ({"speculator_options": {"head": "suffix"}}, "a 'model' with matches alone"),
        ({"num_speculative_tokens": 64}, "above 63"),
        ({"enable_adaptive_verification": True}, "enable_adaptive_verification"),
        ({"dspark_draft_topk": 8}, "dspark_draft_topk is not supported"),
    ],
)
def test_refused_beside_a_head(tiny, tmp_path, change, message):
    head = save_head("eagle3", tmp_path / "head")
    with pytest.raises(ValueError, match=message):
        configure(tiny("qwen3"), ssd(head) | change)


@pytest.mark.parametrize("quantised", ["target", "draft"])
def test_each_model_keeps_its_own_quantisation(tiny, quantised):
    from vllm_ssd.config.placement import Placement
    from vllm_ssd.sources.model import launch

    target, draft = (
        "fp8" if quantised == name else None for name in ("target", "draft")
    )
    spec = ssd(tiny("qwen3"), quantization=draft)
    config = configure(tiny("qwen3"), spec, quantization=target)
    load = launch.load_message(config, Placement(cores=(0,)))
    assert load.engine_args.get("quantization") == draft
    assert bool(config.model_config.quantization) == bool(target)


class Theirs:
    def their_method(self):
        return 1


def test_a_users_worker_extension_is_kept(tiny):
    from vllm.utils.import_utils import resolve_obj_by_qualname

    name = f"{__name__}.Theirs"
    config = configure(tiny("llama"), ssd(tiny("llama")), worker_extension_cls=name)
    extension = resolve_obj_by_qualname(config.parallel_config.worker_extension_cls)
    assert issubclass(extension, Theirs) and hasattr(extension, "ssd_stats")


def test_an_older_vllm_is_an_error_only_once_ssd_is_selected(tiny, monkeypatch):
    monkeypatch.setattr(versions, "version", lambda name: "0.34.1")
    monkeypatch.delitem(vars(plugin), "SSDConfig", raising=False)
    plugin.register()
    assert configure(tiny("llama"), None).speculative_config is None
    with pytest.raises(RuntimeError, match=r"0\.35 or later, but found 0\.34\.1"):
        configure(tiny("llama"), ssd(tiny("llama")))


@pytest.mark.parametrize(
    ("found", "is_newer"),
    [
        *((one, False) for one in ("0.35.0", "0.36.0rc1", "0.36.2+cu130")),
        *((one, True) for one in ("0.36.1rc1.dev7+gabc", "0.37.0rc1", "1.0.0")),
    ],
)
def test_which_vllm_counts_as_newer(monkeypatch, found, is_newer):
    monkeypatch.setattr(versions, "version", lambda name: found)
    versions.refuse_an_older_vllm()
    assert versions.is_newer() == is_newer


def test_installing_keeps_a_newer_vllm_and_make_tests_the_two_that_we_name():
    from importlib.metadata import requires

    from packaging.requirements import Requirement

    (vllm,) = (r for r in map(Requirement, requires("vllm-ssd")) if r.name == "vllm")
    assert vllm.specifier == f">={versions.OLDEST}"
    makefile = (Path(__file__).parents[1] / "Makefile").read_text()
    assert f"VLLM := {versions.NEWEST}\nPREVIOUS_VLLM := {versions.OLDEST}" in makefile


@since_0_36
def test_a_prefill_instance_that_verifies_nothing_is_not_steered(tiny):
    from vllm.config import KVTransferConfig

    spec = ssd(tiny("llama"), prefill_skip_draft_verification=True)
    connector = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_producer")
    config = configure(tiny("llama"), spec, kv_transfer_config=connector)
    method = config.speculative_config.speculator_config
    assert not (method.knows_the_drafts(config) or method.steers(config))


@pytest.mark.parametrize("is_async", [False, True])
def test_no_step_gets_more_rows_than_their_logits_have_room_for(is_async):
    from vllm_ssd.control.width import SchedulerFeedback
    from vllm_ssd.worker.scheduler import _Widths

    widths = _Widths(15, not is_async)
    widths.feedback = SchedulerFeedback(15, 1024)
    assert [widths[batch] for batch in (256, 257, 1024, 4096)] == [15, 7, 3, 0]


def test_the_command_and_the_plugin_import_nothing_heavy():
    code = "import sys, vllm_ssd.cli, vllm_ssd.plugin\n"
    code += "print({'torch', 'vllm'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
