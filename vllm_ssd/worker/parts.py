"""Plugs the paper's modes and the fleet into a worker, if the options ask for them."""

from typing import TYPE_CHECKING

import torch
from vllm.config import SpeculativeConfig, VllmConfig

from vllm_ssd.compat.runner import RequestState
from vllm_ssd.compat.sampler import RejectionSampler
from vllm_ssd.config.options import METHOD
from vllm_ssd.config.placement import Placement
from vllm_ssd.sources.model.own import OwnSource
from vllm_ssd.sources.model.proposer import Proposer
from vllm_ssd.sources.model.source import ConnectedSource
from vllm_ssd.verify.verifier import CoupledVerifier

if TYPE_CHECKING:
    from vllm_ssd.paper.distributions import Distributions


def make_source(
    states: RequestState, device: torch.device, config: VllmConfig, where: Placement
) -> ConnectedSource:
    source: type[ConnectedSource] = OwnSource
    proposer = Proposer
    if where.is_shared:
        from vllm_ssd.fleet.sources import GuestSource, HostSource

        source = GuestSource if where.is_guest else HostSource
    if (options := config.speculative_config.ssd_options).has_papers_rule:
        from vllm_ssd.paper.proposer import proposer_class

        proposer = proposer_class(options)
    return source(states, device, config, where, proposer)


def verifier_class(spec: SpeculativeConfig) -> type[RejectionSampler]:
    if spec.custom_method != METHOD or spec.ssd_options.verify == "ratio":
        return RejectionSampler
    if spec.ssd_options.accept_top_k > 1:
        from vllm_ssd.paper.relaxed import RelaxedVerifier

        return RelaxedVerifier
    return CoupledVerifier


def distributions(config: VllmConfig, device: torch.device) -> "Distributions | None":
    if config.speculative_config.ssd_options.verify != "ratio":
        return None
    from vllm_ssd.paper.distributions import Distributions

    return Distributions(config, device)
