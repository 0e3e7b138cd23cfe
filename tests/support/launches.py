"""Lists what our code would launch on a GPU, besides the target's attention."""

import sys

import pytest
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from support.engines import generate, speculator_of

_OURS = tuple(f"vllm_ssd.{part}" for part in ("compat", "sources", "verify", "worker"))
_ALLOCATIONS = "empty", "new_empty", "empty_like", "lift_fresh"


class _Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_free = operator.is_view or operator.overloadpacket.__name__ in _ALLOCATIONS
        if not is_free and _is_ours(sys._getframe(1)):
            self.names.append(str(operator))
        return operator(*args, **kwargs or {})

    def as_one(self, name, function):
        def call(*args):
            self.names.append(name)
            with _disable_current_modes():
                return function(*args)

        return call


def _is_ours(frame):
    while True:
        module, function = frame.f_globals["__name__"], frame.f_code.co_name
        if not (module.startswith("torch.") or function == "async_tensor_h2d"):
            return module.startswith(_OURS) and function not in ("attend", "forward")
        frame = frame.f_back


def launches_by_step(llm, prompts, params):
    """For each step: whether it verified trees for the requests of the step before,
    and its launches."""
    from vllm_ssd.sources.model import source
    from vllm_ssd.verify import trees, verifier

    speculator, launches, steps, last = speculator_of(llm), _Launches(), [], [None]
    propose = speculator.propose

    def propose_and_note(batch, *args, **kwargs):
        drafts = propose(batch, *args, **kwargs)
        is_steady = batch.num_draft_tokens and last[0] == batch.req_ids
        steps.append((is_steady and not batch.has_prefill, launches.names))
        launches.names, last[0] = [], batch.req_ids
        return drafts

    kernels = [(trees, "lay_out_trees"), (verifier, "coupled_accept")]
    kernels += [(trees, "coupled_accept"), (trees, "keep_paths")]
    kernels += [(source, "gather_outcomes"), (source, "Download")]
    with pytest.MonkeyPatch.context() as patch, launches:
        for owner, name in kernels:
            patch.setattr(owner, name, launches.as_one(name, getattr(owner, name)))
        patch.setattr(speculator, "propose", propose_and_note)
        generate(llm, prompts, params)
    return steps
