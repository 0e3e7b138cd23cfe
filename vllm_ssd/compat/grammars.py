"""vLLM's backends for structured outputs, used outside its scheduler."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm import SamplingParams

from vllm_ssd.compat.check import require, resolve, vllm_imports

with vllm_imports():
    from vllm.tokenizers import get_tokenizer
    from vllm.v1.structured_output.backend_types import (
        StructuredOutputGrammar,
        StructuredOutputOptions,
    )
    from vllm.v1.structured_output.request import get_structured_output_key
    from vllm.v1.structured_output.utils import allocate_token_bitmask

require(
    StructuredOutputGrammar,
    "accept_tokens",
    "rollback",
    "fill_bitmask",
    "is_terminated",
)


def grammar_of(params: SamplingParams) -> tuple[str, str, str] | None:
    """The backend that vLLM chose, the kind of grammar, and its text."""
    given = params.structured_outputs
    if not (given and given._backend) or given.all_constraints_none():
        return None
    kind, text = get_structured_output_key(given)
    return given._backend, kind.name, text


class Automaton:
    def __init__(self, grammar: Any, tokenizer: Any, vocab_size: int) -> None:
        self._grammar, self._tokenizer = grammar, tokenizer
        self._bits = allocate_token_bitmask(1, vocab_size)

    @property
    def has_ended(self) -> bool:
        return self._grammar.is_terminated()

    def take(self, token: int) -> bool:
        return not self.has_ended and self._grammar.accept_tokens("draft", [token])

    def take_back(self, count: int) -> None:
        if count:
            self._grammar.rollback(count)

    def mask(self) -> np.ndarray:
        """Bytes with a bit for each token, the lowest first."""
        self._grammar.fill_bitmask(self._bits, 0)
        return self._bits.numpy()[0].view(np.uint8).copy()

    def spellings(self, tokens: list[int]) -> dict[str, int]:
        names = map(str, self._tokenizer.convert_ids_to_tokens(tokens))
        spelt = dict(zip(names, tokens, strict=True))
        # SentencePiece also has a token for each byte, which models seldom choose.
        return {k: v for k, v in spelt.items() if not k.startswith("<0x")} or spelt


class Compiler:
    def __init__(
        self,
        tokenizer: dict[str, Any],
        switches: dict[str, bool],
        vocab_size: int,
        depth: int,
    ) -> None:
        """`depth` is the most tokens that are ever taken back."""
        self._tokenizer, self._vocab_size = get_tokenizer(**tokenizer), vocab_size
        self._backends: dict[str, Any] = {}
        # The backends read only these parts of an engine's config.
        self._config = SimpleNamespace(
            model_config=None,
            structured_outputs_config=SimpleNamespace(**switches),
            speculative_config=SimpleNamespace(num_speculative_tokens=depth),
        )

    def __call__(self, name: str, kind: str, text: str, stops: list[int]) -> Automaton:
        if name not in self._backends:
            module = f"vllm.v1.structured_output.backend_{name}"
            backend = resolve(f"{module}.{name.title()}Backend")
            self._backends[name] = backend(
                self._config, self._tokenizer, self._vocab_size
            )
        grammar = self._backends[name].compile_grammar(
            StructuredOutputOptions[kind], text, stop_token_ids=set(stops)
        )
        return Automaton(grammar, self._tokenizer, self._vocab_size)
