"""What a layer's attention does besides a softmax over dot products."""

from typing import NamedTuple

import torch
from torch import Tensor


class Fp8(NamedTuple):
    """A cache of 8-bit floats, held as bytes. A stored number times its scale is the
    real one. Each scale is [kv_heads]."""

    dtype: torch.dtype
    query_scale: Tensor  # It applies only if the query is in 8 bits too.
    key_scale: Tensor
    value_scale: Tensor

    def encode(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Each is [tokens, kv_heads, head_size]."""
        most = torch.finfo(self.dtype).max
        scaled = key / self.key_scale[:, None], value / self.value_scale[:, None]
        return [x.clamp(-most, most).to(self.dtype).view(torch.uint8) for x in scaled]

    def decode(self, query: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        """`kv` is [tokens, kv_heads, 2 * head_size]."""
        if query.itemsize == 1:
            scales = self.query_scale.repeat_interleave(query.shape[1] // kv.shape[1])
            query = query.float() * scales[:, None]
        scales = torch.stack((self.key_scale, self.value_scale), dim=1)
        kv = kv.view(self.dtype).float().unflatten(-1, (2, -1)) * scales[..., None]
        return query, kv.flatten(-2)


class Scoring(NamedTuple):
    scale: float
    window: int | None = None  # A row sees this many positions, its own included.
    cap: float = 0.0  # If not 0, each score becomes `cap * tanh(score / cap)`.
    sinks: Tensor | None = None  # [heads], each a further score that has no value
    fp8: Fp8 | None = None

    @property
    def is_plain(self) -> bool:
        return not self.cap and self.sinks is None and self.fp8 is None
