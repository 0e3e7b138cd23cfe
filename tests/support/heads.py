"""Tiny random heads in the real checkpoint formats, with the targets that they fit.

A target has only a few likely tokens, and its head shares its output layer. So even a
random head often has the truth among its guesses, and often in a side branch.
"""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from support.models import VOCAB

FEW = list(range(300, 307))
SIZE, INNER, HEADS, KV_HEADS, HEAD_SIZE = 64, 128, 4, 2, 32
FAMILIES = "eagle", "eagle3", "mtp", "dflash", "dspark"
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": SIZE,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "max_position_embeddings": 1024,
}


def save_target(source, path, mtp=False):
    """From a tiny Qwen3 of four layers. With `mtp`, from a Qwen2, as Xiaomi's MiMo."""
    shutil.copytree(source, path)
    weights = load_file(path / "model.safetensors")
    scale = torch.full((VOCAB, 1), 0.01)
    scale[FEW] = 2
    weights["lm_head.weight"] *= scale
    if mtp:
        norms = "token_layernorm", "hidden_layernorm", "final_layernorm"
        layer = (
            _layer() | dict.fromkeys(norms, (SIZE,)) | {"input_proj": (SIZE, 2 * SIZE)}
        )
        own = _random(_under("model.mtp_layers.0.", layer))
        biases = {
            name.replace("weight", "bias"): torch.zeros(len(weight))
            for name, weight in own.items()
            if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
        }
        weights |= own | biases
        config = json.loads((path / "config.json").read_text())
        config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
        (path / "config.json").write_text(json.dumps(config))
    save_file(weights, path / "model.safetensors")
    return str(path)


def save_head(family, path, target=None, **sizes):
    """With no `target`, only the config is written."""
    config, shapes = _FORMATS[family]()
    path.mkdir()
    (path / "config.json").write_text(json.dumps(_SIZES | config | sizes))
    if target:
        weights = _random(shapes)
        if size := config.get("draft_vocab_size"):  # Its id 0 is the target's 256.
            whole = load_file(f"{target}/model.safetensors")["lm_head.weight"]
            weights["lm_head.weight"] = whole[256 : 256 + size].clone()
            weights["d2t"] = torch.full((size,), 256)
        save_file(weights, path / "model.safetensors")
    return str(path)


def _eagle():
    layer = _layer()
    del layer["input_layernorm"]
    config = {"model_type": "llama", "architectures": ["EagleLlamaForCausalLM"]}
    return config, _under("layers.0.", layer) | {"fc": (SIZE, 2 * SIZE)}


def _eagle3():
    config = {
        "model_type": "llama",
        "architectures": ["Eagle3LlamaForCausalLM"],
        "draft_vocab_size": 128,
        "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
    }
    layer = _layer(inputs=2 * SIZE) | {"hidden_norm": (SIZE,)}
    return config, _under("midlayer.", layer) | {
        "fc": (SIZE, 3 * SIZE),
        "norm": (SIZE,),
    }


def _dflash():
    config = {
        "model_type": "qwen3",
        "architectures": ["DFlashDraftModel"],
        "block_size": 5,
        "dflash_config": {"mask_token_id": 5, "target_layer_ids": [0, 2]},
    }
    layer = _layer() | {f"self_attn.{one}_norm": (HEAD_SIZE,) for one in "qk"}
    own = {"fc": (SIZE, 2 * SIZE), "norm": (SIZE,), "hidden_norm": (SIZE,)}
    return config, _under("layers.0.", layer) | own


def _dspark():
    config = {
        "model_type": "qwen3",
        "architectures": ["Qwen3DSparkModel"],
        "block_size": 4,
        "mask_token_id": 5,
        "target_layer_ids": [0, 2],
        "markov_rank": 16,
        "draft_vocab_size": 128,
    }
    markov = {"markov_w1": (VOCAB, 16), "markov_w2": (128, 16)}
    return config, _dflash()[1] | _under("markov_head.", markov)


_FORMATS = {"eagle": _eagle, "eagle3": _eagle3, "dflash": _dflash, "dspark": _dspark}


def _layer(inputs=SIZE):
    return {
        "self_attn.q_proj": (HEADS * HEAD_SIZE, inputs),
        "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, inputs),
        "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, inputs),
        "self_attn.o_proj": (SIZE, HEADS * HEAD_SIZE),
        "mlp.gate_proj": (INNER, SIZE),
        "mlp.up_proj": (INNER, SIZE),
        "mlp.down_proj": (SIZE, INNER),
        "input_layernorm": (SIZE,),
        "post_attention_layernorm": (SIZE,),
    }


def _under(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def _random(shapes):
    generator = torch.Generator().manual_seed(1)
    return {
        f"{name}.weight": torch.randn(shape, generator=generator) / shape[1] ** 0.5
        if shape[1:]
        else torch.ones(shape)
        for name, shape in shapes.items()
    }
