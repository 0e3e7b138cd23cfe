"""Tiny random checkpoints in the architectures that people serve, and their heads."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.heads import FEW
from support.models import DRAFT, VOCAB

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# Small states keep a block short, so that a few tokens cross several.
_QWEN = {
    "layer_types": ["linear_attention"] * 2 + ["full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_WINDOWED = {
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_GEMMA = _WINDOWED | {"tie_word_embeddings": True}
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "final_logit_softcapping": 30.0}
_TEXT = {
    "qwen3_5": ("Qwen3_5TextConfig", _QWEN),
    "qwen3_5_moe": (
        "Qwen3_5MoeTextConfig",
        _QWEN | _EXPERTS | {"shared_expert_intermediate_size": 32},
    ),
    "gpt_oss": (
        "GptOssConfig",
        _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "gemma2": (
        "Gemma2Config",
        _GEMMA | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    ),
    "gemma3": ("Gemma3TextConfig", _GEMMA | {"query_pre_attn_scalar": 32}),
    "gemma4": (
        "Gemma4TextConfig",
        _GEMMA4
        | {"num_kv_shared_layers": 2}
        | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8},
    ),
    "ministral3": ("Ministral3Config", {}),
}
# The last of the tokenizer's ids, which `random_prompts` seldom draws.
IMAGE_TOKENS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
VISION_START, IMAGE_PAD, VISION_END, VIDEO_PAD = range(VOCAB - 4, VOCAB)
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "patch_size": 16}


def save(name, path, few=False):
    """`name` is a key of `_TEXT`, perhaps with "+vision". With `few`, only a few tokens
    are likely, so that a random head often guesses one."""
    family, _, vision = name.partition("+")
    config_class, extra = _TEXT[family]
    torch.manual_seed(0)
    config = getattr(transformers, config_class)(**_SIZES | extra)
    kind = transformers.AutoModelForCausalLM
    if vision:
        config, kind = (
            _WRAPPERS[family](config),
            transformers.AutoModelForImageTextToText,
        )
    model = kind.from_config(config)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if key.endswith("A_log"):  # So that a state remembers many tokens.
                weight.uniform_(-4, -2)
            elif key.endswith("sinks"):  # So that they take much of the attention.
                weight.uniform_(2, 5)
            elif key.endswith("bias"):
                weight.normal_(0, 0.1)
            elif "embed_tokens.w" in key and family.startswith("gemma"):
                weight /= 4  # Or a model with tied weights would repeat its input.
        if few:
            _favour_few(model.get_output_embeddings().weight)
    model.save_pretrained(path)
    _save_tokenizer(Path(path))
    if name == "qwen3_5+vision":
        _save_processors(path)
    return str(path)


def add_mtp_layer(path):
    """To a Qwen3.5. It is a copy of the model's own attention layer."""
    file, config_file = Path(path, "model.safetensors"), Path(path, "config.json")
    weights = load_file(file)
    for key, weight in list(weights.items()):
        if ".layers.2." in key:
            weights[f"mtp.layers.0.{key.partition('.layers.2.')[2]}"] = weight.clone()
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        weights[f"mtp.{norm}.weight"] = torch.zeros(64)
    weights["mtp.fc.weight"] = torch.randn(64, 128) / 11
    save_file(weights, file)
    config = json.loads(config_file.read_text())
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    config_file.write_text(json.dumps(config))


def save_assistant(path):
    """For the tiny Gemma 4."""
    sizes = {"num_hidden_layers": 2, "num_kv_shared_layers": 2}
    sizes |= {"vocab_size_per_layer_input": 0, "hidden_size_per_layer_input": 0}
    sizes |= {"layer_types": _WINDOWED["layer_types"][:2]}
    text = transformers.Gemma4TextConfig(**_SIZES | _GEMMA4 | sizes)
    config = transformers.Gemma4AssistantConfig(
        text_config=text, backbone_hidden_size=64
    )
    model = transformers.Gemma4AssistantForCausalLM(config)
    with torch.no_grad():
        _favour_few(model.get_output_embeddings().weight)
    model.save_pretrained(path)
    return str(path)


def _favour_few(rows):
    kept = rows[FEW] * 2
    rows *= 0.01
    rows[FEW] = kept


def _qwen_with_vision(text):
    return transformers.Qwen3_5Config(
        text_config=text,
        vision_config={"depth": 1, "num_heads": 2, "out_hidden_size": 64}
        | {"hidden_size": 32, "intermediate_size": 32, "num_position_embeddings": 16},
        vision_start_token_id=VISION_START,
        image_token_id=IMAGE_PAD,
        vision_end_token_id=VISION_END,
        video_token_id=VIDEO_PAD,
    )


_WRAPPERS = {
    "qwen3_5": _qwen_with_vision,
    "gemma3": lambda text: transformers.Gemma3Config(
        text_config=text,
        vision_config=_VISION | {"image_size": 32},
        mm_tokens_per_image=4,
        initializer_range=0.2,
    ),
    "ministral3": lambda text: transformers.Mistral3Config(
        text_config=text, vision_config=_VISION, tie_word_embeddings=False
    ),
}


def _save_tokenizer(path):
    """The usual one, whose last ids are renamed to mark images."""
    transformers.AutoTokenizer.from_pretrained(DRAFT).save_pretrained(path)
    file = path / "tokenizer.json"
    saved = json.loads(file.read_text())
    model, flags = saved["model"], saved["added_tokens"][0]
    gone = {token for token, index in model["vocab"].items() if index >= VISION_START}
    model["merges"] = [m for m in model["merges"] if gone.isdisjoint((*m, "".join(m)))]
    model["vocab"] = {t: i for t, i in model["vocab"].items() if t not in gone}
    for index, token in enumerate(IMAGE_TOKENS, VISION_START):
        model["vocab"][token] = index
        saved["added_tokens"].append(flags | {"id": index, "content": token})
    file.write_text(json.dumps(saved))


def _save_processors(path):
    size = {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=16, size=size),
        video_processor=transformers.Qwen3VLVideoProcessor(patch_size=16, size=size),
        tokenizer=transformers.AutoTokenizer.from_pretrained(path),
    ).save_pretrained(path)
