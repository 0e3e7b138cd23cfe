"""Has the portable platform treat the drafter's only model as a draft."""

from vllm_ssd.portable.linear import pack_models
from vllm_ssd.portable.worker import PortableWorker


class Int8Worker(PortableWorker):
    def pack_weights(self) -> None:
        pack_models(target=None, draft=self.get_model())
