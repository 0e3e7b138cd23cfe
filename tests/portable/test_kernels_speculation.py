from types import SimpleNamespace

import pytest
import torch
from support.versions import since_0_36
from vllm.triton_utils import tl
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

CPU = torch.device("cpu")


@pytest.fixture
def verify(compare, batch, monkeypatch):
    """Compares verification of drafts from a model that is close to the target."""
    # The interpreter has no libdevice.
    libdevice = SimpleNamespace(log1p=lambda x: tl.log(1 + x))
    monkeypatch.setattr(rejection_sampler_utils, "tldevice", libdevice)
    slots, steps = batch.expanded_idx_mapping, batch.expanded_local_pos

    def run(*args, **kwargs):
        sampled, counts = rejection_sampler_utils.rejection_sample(*args, **kwargs)
        # vLLM leaves the rest of each row uninitialised.
        return sampled.where(torch.arange(4) < counts[:, None], -1), counts

    def verify(drafting, **options):
        logits = batch.logits * 1.5
        logits[:, ::7] = -torch.inf
        guesses = logits + torch.randn_like(logits)
        temperatures = batch.temperature[slots]
        cache, drafts = None, guesses.argmax(dim=1)
        if drafting != "greedy":
            values = torch.zeros(batch.max_num_reqs, 4, batch.vocab_size)
            values[slots, steps] = guesses * temperatures[:, None]
            cache = SimpleNamespace(values=values, row_mapping=None)
            drafts = guesses.softmax(dim=1).multinomial(1)[:, 0]
        if drafting == "sharded":
            cache.values = values.flip(0)
            cache.row_mapping = torch.arange(batch.max_num_reqs).flip(0)
        drafts = drafts.roll(1).int()
        drafts[(steps == 3).nonzero()[0]] = -1
        return compare(
            run,
            logits,
            cache,
            drafts,
            batch.cu_num_logits,
            batch.positions[batch.logits_indices],
            batch.idx_mapping,
            slots,
            steps,
            batch.temperature,
            batch.seeds,
            batch.num_steps,
            **options,
        )

    return verify


@pytest.mark.twins("rejection_sample")
@pytest.mark.parametrize("batch", range(6), indirect=True)
@pytest.mark.parametrize("drafting", ["greedy", "probabilistic"])
def test_rejection_sampling(verify, drafting):
    verify(drafting)


@pytest.mark.twins("rejection_sample")
@pytest.mark.parametrize("batch", [1], indirect=True)
@pytest.mark.parametrize(
    "options",
    [
        {"use_fp64": True, "skip_masked_vocab_blocks": True},
        {"synthetic_conditional_rates": torch.ones(3)},
        {"use_block_verification": True},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # Masked lanes.
def test_rejection_sampling_options(verify, batch, options):
    batch.temperature[:] = 0.8
    verify("sharded", **options)


@since_0_36
@pytest.mark.twins("rejection_sample")
@pytest.mark.parametrize("batch", range(2), indirect=True)
def test_a_draft_temperature(verify, batch):
    batch.temperature[:] = 0.8
    verify("probabilistic", draft_temperature=batch.temperature / 4)


@pytest.mark.twins("greedy_argmax")
def test_greedy_drafts(compare, batch):
    batch.logits[::2, 5] = torch.nan
    compare("greedy_argmax", batch.logits.round().bfloat16())


@pytest.mark.twins("standalone_ar.speculator.prepare_prefill_inputs")
def test_draft_model_inputs(compare, batch):
    buffers = InputBuffers(batch.max_num_reqs, 64, CPU)
    buffers.seq_lens.fill_(5)
    batch.num_reqs, batch.num_tokens = batch.size, len(batch.input_ids)
    batch.query_start_loc_np = batch.query_start_loc.numpy()
    compare(
        "prepare_prefill_inputs",
        buffers,
        batch,
        batch.last_sampled,
        batch.num_rejected,
        batch.ints(1, 9, 64),
        batch.ints(1, 9, 64, dtype=torch.int64),
        batch.ints(1, 9, batch.max_num_reqs, dtype=torch.int64),
        batch.max_num_reqs,
        max_model_len=21,  # The longest request's length.
    )


def drafts_from_the_text(speculator_class, batch, **options):
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(num_speculative_tokens=3, **options),
        scheduler_config=SimpleNamespace(max_num_seqs=batch.max_num_reqs),
        model_config=SimpleNamespace(max_model_len=batch.max_len),
    )
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=batch.all_token_ids % 3),
        total_len=SimpleNamespace(gpu=torch.tensor([1, 2, 3, 6, 12, 20, 30, 40, 48])),
    )
    batch.num_reqs = batch.size

    def propose():
        unused, speculator = [None] * 4, speculator_class(config, CPU, states)
        drafts = speculator.propose(
            batch, *unused, batch.num_sampled, None, batch.last_sampled, *unused[:3]
        )
        return drafts, getattr(speculator, "num_valid", None)

    return propose


@pytest.mark.twins("_ngram_scan_kernel", "_ngram_finalize_kernel")
@pytest.mark.parametrize(("min_n", "max_n"), [(1, 1), (2, 4)])
def test_ngram_drafts(compare, batch, min_n, max_n):
    options = {"prompt_lookup_min": min_n, "prompt_lookup_max": max_n}
    compare(drafts_from_the_text(NgramGPUSpeculator, batch, **options))


@pytest.mark.twins("_suffix_local_scan_kernel", "_suffix_finalize_kernel")
@pytest.mark.parametrize(("depth", "corpus"), [(1, 0), (8, 0), (4, 64)])
def test_suffix_drafts(compare, batch, depth, corpus):
    options = {
        "suffix_decoding_max_tree_depth": depth,
        "suffix_decoding_corpus_tokens": corpus,
        "suffix_decoding_max_cached_requests": 9,
        "enable_adaptive_verification": False,
    }
    compare(drafts_from_the_text(SuffixSpeculator, batch, **options))
