"""`doctor` says what `vllm serve` then does, for each refusal and each reason for
chains that the manual lists. Both run on vLLM's CUDA platform, with no real GPU."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from support import stand_in_cuda
from support.engines import Host
from support.models import DRAFT

DOCS = Path(__file__).parents[1] / "docs"
SIZES = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
SIZES |= {"num_hidden_layers": 2, "hidden_size": 1024}
# Each is a Transformers config's name, its architecture, and its settings.
MODELS = {
    "Qwen3": ("Qwen3ForCausalLM", SIZES),
    "Qwen3Moe": ("Qwen3MoeForCausalLM", SIZES),
    "Qwen3Next": ("Qwen3NextForCausalLM", {}),
    "Qwen3_5Text": ("Qwen3_5ForCausalLM", {}),
    "DeepseekV3": ("DeepseekV3ForCausalLM", {}),
    "Mamba2": ("Mamba2ForCausalLM", {}),
    "Bloom": ("BloomForCausalLM", {"hidden_size": 1024, "n_head": 16}),
    "Llama4Text": ("Llama4ForCausalLM", {}),
    "Whisper": ("WhisperForConditionalGeneration", {}),
}


@dataclass
class Case:
    words: str  # As the manual has them.
    says: str  # What both must say.
    args: dict = field(default_factory=dict)  # As in the file of `vllm serve --config`.
    spec: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    target: str = "Qwen3"
    draft: str = "Qwen3"
    env: dict = field(default_factory=dict)
    change: str = ""  # Of the machine: a newer vLLM, or another accelerator.


def compiling(**settings):
    return {"compilation-config": settings}


TP2, DP2 = {"tensor-parallel-size": 2}, {"data-parallel-size": 2}
CONNECTOR = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
MLA = {"target": "DeepseekV3"}
CHAINS = [
    Case('`verify: "ratio"`', "'ratio'", options={"verify": "ratio"}),
    Case("`accept_top_k`", "accept_top_k", options={"accept_top_k": 2}),
    Case("a `fan_out` of the paper's", "fan_out", options={"fan_out": "uniform"}),
    Case("K above 63", "above 63", spec={"num_speculative_tokens": 64}),
    Case("a `fallback` other than `auto`", "fallback", options={"fallback": "wait"}),
    Case("A newer vLLM", "a vLLM newer than", change="newer"),
    Case("pipeline parallelism", "pipeline", {"pipeline-parallel-size": 2}),
    Case(
        "context parallelism",
        "context par",
        TP2 | {"decode-context-parallel-size": 2},
        **MLA,
    ),
    Case("experts under data parallelism", "experts under", DP2, target="Qwen3Moe"),
    Case(
        "`enable_elastic_ep`",
        "elastic",
        TP2
        | {
            "enable-elastic-ep": True,
            "enable-eplb": True,
            "eplb-config": {"use_async": False},
            "enable-expert-parallel": True,
        },
        target="Qwen3Moe",
    ),
    Case(
        "micro-batches",
        "micro-batches",
        {"ubatch-size": 2, "all2all-backend": "deepep_low_latency"},
    ),
    Case("`VLLM_BATCH_INVARIANT`", "INVARIANT", env={"VLLM_BATCH_INVARIANT": "1"}),
    Case("a KV connector", "a KV connector", {"kv-transfer-config": CONNECTOR}),
    Case(
        "adaptive verification", "adaptive", spec={"enable_adaptive_verification": True}
    ),
    Case(
        "returned experts or hidden states",
        "returned experts",
        {"enable-return-routed-experts": True},
        target="Qwen3Moe",
    ),
    Case("custom logits processors", "custom logits", {"logits-processors": ["a:B"]}),
    Case(
        "`fuse_attn_quant`",
        "fused with quant",
        compiling(pass_config={"fuse_attn_quant": True}),
    ),
    Case("`kv_sharing_fast_prefill`", "kv_sharing", {"kv-sharing-fast-prefill": True}),
    Case("`use_replayssm`", "replayssm", {"use-replayssm": True}, target="Qwen3_5Text"),
    Case("`cudagraph_mode` FULL", "mode FULL", compiling(cudagraph_mode="FULL")),
    Case("a context or batch of under 8 tokens", "below 8", {"max-model-len": 7}),
    Case("MLA", "MLA", **MLA),
    Case(
        "recurrent layers other than Qwen's Gated DeltaNet",
        "recurrent",
        target="Mamba2",
    ),
    Case("chunked attention", "chunked attention", target="Llama4Text"),
    Case("ALiBi", "ALiBi", target="Bloom"),
    Case(
        "`rswa_window`",
        "rswa_window",
        {"hf-overrides": {"rswa_window": 128}},
    ),
    Case(
        "a KV cache quantised other than as `fp8`, `fp8_e4m3` or `fp8_e5m2`",
        "a KV cache of type",
        {"kv-cache-dtype": "int8_per_token_head"},
    ),
    Case(
        "an attention head size that the kernels lack",
        "heads of size 96",
        {"hf-overrides": {"head_dim": 96}},
    ),
    Case(
        "a backend other than FlashAttention and Triton",
        "FLEX_ATTENTION",
        {"attention-backend": "FLEX_ATTENTION"},
    ),
]
REFUSALS = [
    Case(
        "Pipeline parallelism without async scheduling",
        "needs async",
        {"pipeline-parallel-size": 2, "no-async-scheduling": True},
    ),
    Case("ROCm, XPU and other accelerators", "CUDA", change="another accelerator"),
    Case(
        "A draft with another tokenizer", "Token id 500", target="Ours", draft="Swapped"
    ),
    Case("Recurrent", "cannot be branched", draft="Mamba2"),
    Case("hybrid", "cannot be branched", draft="Qwen3Next"),
    Case("encoder-decoder drafts", "token ids only", draft="Whisper"),
    Case("Diffusion targets", "diffusion", {"hf-overrides": {"canvas_length": 32}}),
    Case(
        "watermarking",
        "atermark",
        {"watermark-config": {"algorithm": "gumbel", "key": 42}},
    ),
    Case("trace replay", "enable_trace_replay", {"enable-trace-replay": True}),
    Case(
        "prefill context parallelism",
        "PCP",
        {"prefill-context-parallel-size": 2},
        **MLA,
    ),
    *(
        Case(f"`{words}`", key, spec={key: value})
        for words, key, value in (
            ("rejection_sample_method", "rejection_sample_method", "block"),
            ("draft_sample_method", "draft_sample_method", "probabilistic"),
            ("prompt_lookup_*", "prompt_lookup_max", 3),
            ("suffix_decoding_*", "suffix_decoding_corpus_tokens", 0),
            ("parallel_drafting", "parallel_drafting", True),
            ("draft_tensor_parallel_size", "draft_tensor_parallel_size", 2),
            (
                "draft_decode_context_parallel_size",
                "draft_decode_context_parallel_size",
                2,
            ),
            ("use_local_argmax_reduction", "use_local_argmax_reduction", True),
        )
    ),
    Case(
        "",
        "bias the ratio",
        spec={"enable_adaptive_verification": True},
        options={"verify": "ratio"},
    ),
]
IN_CI = ("a KV connector", "Pipeline parallelism without async scheduling")


def each(cases):
    return pytest.mark.parametrize(
        "case",
        [
            pytest.param(
                one,
                id=one.words or one.says,
                marks=() if one.words in IN_CI else pytest.mark.long,
            )
            for one in cases
        ],
    )


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("agreement")
    for name, (architecture, settings) in MODELS.items():
        config = getattr(transformers, f"{name}Config")
        settings |= {"architectures": [architecture], "dtype": "bfloat16"}
        config(**settings).save_pretrained(folder / name)
    for name in ("Ours", "Swapped"):
        transformers.AutoConfig.from_pretrained(folder / "Qwen3").save_pretrained(
            folder / name
        )
        transformers.AutoTokenizer.from_pretrained(DRAFT).save_pretrained(folder / name)
    tokenizer = json.loads((path := folder / "Swapped/tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    a, b = (token for token, index in vocab.items() if index in (500, 900))
    vocab[a], vocab[b] = vocab[b], vocab[a]
    path.write_text(json.dumps(tokenizer))

    def ask(case, shape="auto"):
        spec = {"method": "ssd", "model": str(folder / case.draft)} | case.spec
        spec["speculator_options"] = case.options | {"shape": shape}
        settings = {"model": str(folder / case.target), "speculative-config": spec}
        (path := folder / "serve.yaml").write_text(json.dumps(settings | case.args))
        env, change = case.env, case.change
        return host.run(lambda _: stand_in_cuda.doctor_and_engine(path, env, change))

    with Host(stand_in_cuda.install, forked=False) as host:
        yield ask


def test_both_give_trees_by_default(ask):
    (code, doctor), engine = ask(Case("", ""))
    assert code == 0 and "verifies trees" in doctor and engine == "trees"


@each(CHAINS)
def test_both_give_the_same_reason_for_chains(ask, case):
    (code, doctor), engine = ask(case)
    assert engine.startswith("chains: ") and case.says in engine
    assert code == 0 and f"no trees with {engine.removeprefix('chains: ')}." in doctor
    (code, doctor), engine = ask(case, "tree")
    if "fallback" in case.options:  # That one has trees when they are asked for.
        assert code == 0 and engine == "trees"
    else:
        assert (
            code == 1 and "cannot be 'tree'" in doctor and "cannot be 'tree'" in engine
        )


@each(REFUSALS)
def test_both_refuse(ask, case):
    (code, doctor), engine = ask(case)
    assert engine.startswith("refused: ") and case.says in engine
    assert code == 1 and case.says in doctor.partition("FAIL")[2]


def unlisted(cells, cases):
    """What is left of the manual's lists once each case's words are taken out."""
    text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", ", ".join(cells))
    for words in sorted((case.words for case in cases), key=len, reverse=True):
        assert words in text
        text = text.replace(words, "")
    return set(re.findall(r"[\w*]+", text)) - {"or", "and"}


def test_the_cases_are_all_that_the_manual_lists():
    refused = re.findall(
        r"^\| (.*?) \| Refused \|", (DOCS / "compatibility.md").read_text(), re.M
    )
    assert unlisted(refused, REFUSALS) == set()
    rows = r"^\| (?:Our options|The engine|The model) \| (.*) \|"
    reasons = re.findall(rows, (DOCS / "options.md").read_text(), re.M)
    assert unlisted(reasons, CHAINS) == set()
