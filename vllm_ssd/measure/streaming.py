"""An engine that gives its answer as it comes, for `demo`. It lives in a `Remote`."""

import time
from collections.abc import Iterator

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

import vllm_ssd
from vllm_ssd.measure.engine import TimedEngine
from vllm_ssd.measure.records import Piece


class StreamingEngine(TimedEngine):
    def chat(self, prompt: str, max_tokens: int) -> Iterator[Piece]:
        tokens = self._llm.get_tokenizer().apply_chat_template(
            [{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=False,
        )
        params = SamplingParams(
            temperature=0, max_tokens=max_tokens, output_kind=RequestOutputKind.DELTA
        )
        engine = self._llm.llm_engine
        (request,) = engine.renderer.render_cmpl([{"prompt_token_ids": tokens}])
        engine.add_request("demo", request, params)
        while engine.has_unfinished_requests():
            for output in engine.step():
                new = output.outputs[0]
                yield Piece(time.perf_counter(), list(new.token_ids), new.text)

    def stats(self) -> Iterator[dict]:
        yield vllm_ssd.stats(self._llm)
