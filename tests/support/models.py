"""Real checkpoints, and tiny random ones for tests where the text does not matter."""

import json

import torch

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 49152  # Of their tokenizer, which the tiny models share.

_THE = 260
_FAMILIES = {
    "llama": ("LlamaConfig", {}),
    "qwen2": ("Qwen2Config", {}),
    "qwen3": ("Qwen3Config", {}),
    "windowed": ("MistralConfig", {"sliding_window": 24}),
}


class TinyModels:
    def __init__(self, folder):
        self._folder = folder

    def __call__(self, family, error=0.0, padding=0, **config):
        """A model's path. With `error` it is a draft: the same weights, disturbed.

        Padding rows are 0 in the output layer, so that they are never sampled greedily.
        """
        name = "-".join(map(str, (family, error, padding, *config.values())))
        path = self._folder / name
        if not path.exists():
            _save(path, family, error, padding, config)
        return str(path)


def _save(path, family, error, padding, overrides):
    import transformers

    config_class, extra = _FAMILIES[family]
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
        # Large enough that attention is sharp, so that wrong KV changes the text.
        "initializer_range": 0.25,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(0)
    config = getattr(transformers, config_class)(**settings | extra | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        model.lm_head.weight *= 4  # As sure of its next token as a trained model.
        model.lm_head.weight[_THE] *= 3  # So that banning a common word has an effect.
        for weight in model.parameters():
            weight += error * weight.std() * torch.randn_like(weight)
        if padding:
            model.resize_token_embeddings(VOCAB + padding, mean_resizing=False)
            model.lm_head.weight[VOCAB:] = 0
    model.save_pretrained(path)
    transformers.AutoTokenizer.from_pretrained(DRAFT).save_pretrained(path)


def random_prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        {
            "prompt_token_ids": torch.randint(
                20, VOCAB, (n,), generator=generator
            ).tolist()
        }
        for n in lengths
    ]


def lora_adapter(folder):
    """For a tiny model."""
    from safetensors.torch import save_file
    from vllm.lora.request import LoRARequest

    torch.manual_seed(0)
    name = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight"
    weights = {"A": torch.randn(8, 128) / 20, "B": torch.randn(64, 8) / 20}
    weights = {name.format(key): weight for key, weight in weights.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    config["peft_type"] = "LORA"
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest("adapter", 1, str(folder))
