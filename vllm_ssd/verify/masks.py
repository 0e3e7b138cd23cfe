"""Gives each node of a tree the grammar's mask for its own path."""

from typing import Any

from vllm_ssd.compat.check import overrides
from vllm_ssd.compat.scheduler import (
    DraftTokenIds,
    ModelRunnerOutput,
    Scheduler,
    SchedulerMixin,
    SchedulerOutput,
    feedback_in,
)


@overrides(Scheduler)
class MasksTrees(SchedulerMixin):
    """To be mixed into a scheduler, which would read a draft as a chain."""

    def _hear(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        if step.has_structured_output_requests and (feedback := feedback_in(output)):
            for name in step.num_scheduled_tokens:
                if request := self.requests.get(name):
                    parents = feedback.parents.get(name, [])
                    is_chain = parents == list(range(len(parents)))
                    request.ssd_parents = None if is_chain else parents
        super()._hear(step, output)

    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        drafts = draft_token_ids
        super().update_draft_token_ids(drafts)  # type: ignore[misc]
        for name, tokens in zip(drafts.req_ids, drafts.draft_token_ids, strict=True):
            request: Any = self.requests.get(name)
            # vLLM has cut the draft where the grammar refuses it as a chain.
            if getattr(request, "ssd_parents", None) and request.spec_token_ids:
                request.spec_token_ids = tokens

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> Any:
        step = scheduler_output
        output = super().get_grammar_bitmask(step)  # type: ignore[misc]
        if not output:
            return output
        names = output.structured_output_request_ids
        # The calls below write into the buffer that vLLM's result is a view of.
        output.grammar_bitmask = masks = output.grammar_bitmask.copy()
        for name, own in zip(
            names, masks.reshape(len(names), -1, masks.shape[1]), strict=True
        ):
            parents = getattr(self.requests[name], "ssd_parents", None)
            draft = step.scheduled_spec_decode_tokens.get(name)
            for path in _paths(parents, len(draft)) if parents and draft else ():
                tokens = {name: [draft[row - 1] for row in path[1:]]}
                manager = self.structured_output_manager
                own[path] = manager.grammar_bitmask(self.requests, [name], tokens)[
                    : len(path)
                ]
        return output


def _paths(parents: list[int], count: int) -> list[list[int]]:
    """The rows from the root to each leaf. Filler hangs from the row before it."""
    parents = [*parents, *range(len(parents), count)][:count]
    paths = [[0]]
    for row, parent in enumerate(parents, 1):
        paths.append([*paths[parent], row])
    return [path for row, path in enumerate(paths) if row not in parents]
