"""An EAGLE-3 head for a Llama target, and its checkpoint in the format that vLLM reads.

It shares the target's embedding, and its output layer is all or part of the target's.
"""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama


def layers_read(target_config: Any) -> list[int]:
    """The head reads the inputs of these layers of the target."""
    layers = target_config.num_hidden_layers
    return [2, layers // 2, layers - 3]


class Eagle3(nn.Module):
    def __init__(self, target_config: Any) -> None:
        super().__init__()
        self.config = config = copy.deepcopy(target_config)
        config.num_hidden_layers, config.architectures = 1, ["Eagle3LlamaForCausalLM"]
        config.eagle_aux_hidden_state_layer_ids = layers_read(target_config)
        config.tie_word_embeddings, size = False, config.hidden_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        shapes = {
            "q_proj": (2 * size, queries),
            "k_proj": (2 * size, keys),
            "v_proj": (2 * size, keys),
            "o_proj": (queries, size),
        }
        attention = {name: nn.Linear(*io, bias=False) for name, io in shapes.items()}
        norms = "input_layernorm", "hidden_norm", "post_attention_layernorm"
        self.fc = nn.Linear(3 * size, size, bias=False)
        self.midlayer: Any = nn.ModuleDict(
            {name: llama.LlamaRMSNorm(size, config.rms_norm_eps) for name in norms}
            | {"self_attn": nn.ModuleDict(attention), "mlp": llama.LlamaMLP(config)}
        )
        self.norm = llama.LlamaRMSNorm(size, config.rms_norm_eps)
        self._rope = llama.LlamaRotaryEmbedding(config)

    def unroll(self, states: Tensor, embeds: Tensor, depth: int) -> Iterator[Tensor]:
        """Drafts from every position at once, given the right tokens.

        `states` and `embeds` are [texts, positions, size], from the target. At depth d,
        counted from 1, row i stands for the target's last hidden state at i + d.
        """
        layer, length = self.midlayer, states.shape[1] - depth
        hidden, keys, values = self.fc(states[:, :length]), [], []
        masks = [torch.ones(length, length, dtype=torch.bool).tril()]
        for step in range(depth):
            tokens = layer.input_layernorm(embeds[:, step + 1 :][:, :length])
            both = torch.cat((tokens, layer.hidden_norm(hidden)), dim=-1)
            query, key, value = (
                layer.self_attn[f"{name}_proj"](both)
                .unflatten(-1, (-1, self.config.head_dim))
                .transpose(1, 2)
                for name in "qkv"
            )
            angles = self._rope(query, torch.arange(length)[None] + step)
            query, key = llama.apply_rotary_pos_emb(query, key, *angles)
            keys.append(key)
            values.append(value)
            seen = torch.cat(keys, 2), torch.cat(values, 2), torch.cat(masks, 1)
            read = nn.functional.scaled_dot_product_attention(
                query, *seen, enable_gqa=True
            )
            # Of the deeper steps, a row sees only its own.
            masks.append(torch.eye(length, dtype=torch.bool))
            hidden = hidden + layer.self_attn.o_proj(read.transpose(1, 2).flatten(2))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            yield self.norm(hidden)

    def save(self, folder: Path, output: tuple[Tensor, Tensor] | None = None) -> str:
        """`output` is a smaller vocabulary: its ids, and their rows of the layer."""
        weights = {name: one.bfloat16() for name, one in self.state_dict().items()}
        if output:
            ids, weights["lm_head.weight"] = output
            weights["d2t"] = ids - torch.arange(len(ids))
            self.config.draft_vocab_size = len(ids)
        self.config.save_pretrained(folder)
        save_file(weights, folder / "model.safetensors")
        return str(folder)
