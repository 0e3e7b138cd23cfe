"""Whether SSD pays and, if not, what to change. The log and `bench` both say it."""

from collections.abc import Mapping

_PAYS = 1.03  # A smaller speed-up is within the estimate's error.
_LEAST_STEPS = 20

Signs = Mapping[str, float | None]


def signs(grown: Mapping[str, float]) -> dict[str, float | None]:
    """From what the totals of `vllm_ssd.stats` grew by in some stretch of time."""

    def ratio(part: str, whole: str) -> float | None:
        return grown[part] / grown[whole] if grown[whole] else None

    return {
        "steps": grown["steps"],
        "estimated_speedup": ratio("plain_seconds", "step_seconds"),
        "resting_share": ratio("resting_steps", "steps"),
        "wait_share": ratio("wait_seconds", "step_seconds"),
        "down_share": ratio("misses_drafter_down", "lookups"),
        "behind_share": ratio("misses_not_followed", "lookups"),
        "hit_rate": ratio("hits", "lookups"),
        "late_share": ratio("late", "hits"),
        "awaited_share": ratio("wait_seconds", "drafter_round_seconds"),
        "lookups_per_round": ratio("lookups", "drafter_rounds"),
        "accepted_per_draft": ratio("accepted_tokens", "drafts"),
    }


def advise(found: Signs) -> str | None:
    """One line, which is the same for as long as its cause is."""
    if (found.get("steps") or 0) < _LEAST_STEPS:
        return None
    if (found.get("estimated_speedup") or _PAYS) < _PAYS:
        return f"SSD is not paying: {_why_not(found)}"
    # A drafter that is waited for nearly all the time is not trying to work ahead.
    overlaps = (found.get("awaited_share") or 0) < 0.7
    has_hits = (found.get("hit_rate") or 0) > 0.1
    if overlaps and has_hits and (found.get("late_share") or 0) > 0.5:
        return (
            "Most of SSD's hits are late: too few draft passes fit in a verification. "
            "Use a smaller draft, or give it faster hardware with 'draft_device'."
        )
    return None


def _why_not(found: Signs) -> str:
    def exceeds(name: str, limit: float) -> bool:
        return (found.get(name) or 0) > limit

    if exceeds("down_share", 0.5):
        return "the drafter is down or too slow to answer. See its warning in the log."
    if exceeds("behind_share", 0.5):
        return (
            "the drafter is still reading prompts, or has no room for the requests. "
            "Lower max_num_seqs, or give it hardware of its own with 'draft_device'."
        )
    # A large batch that rests has drafts only in probes, and most of those are matches.
    is_judged = not (exceeds("resting_share", 0.5) and exceeds("lookups_per_round", 4))
    accepted = found.get("accepted_per_draft")
    if is_judged and accepted is not None and accepted < 0.4:
        return "the target rejects most drafts. Choose a draft that suits this text."
    if exceeds("wait_share", 0.2):
        return (
            "the target spends its gain waiting for the drafter. Use a smaller draft, "
            "or give it faster hardware with 'draft_device'."
        )
    if exceeds("resting_share", 0.5):
        return (
            "drafts did not repay their time, so they are mostly off. With few "
            "requests, choose a draft that suits this text. With many, spread them "
            "over more replicas, or serve them without speculation."
        )
    if accepted is None:  # No draft was verified, so no row can be to blame.
        return (
            "the drafter is idle, since its drafts did not repay its passes. Choose a "
            "draft that suits this text, or a smaller one."
        )
    return (
        "verifying more rows costs the target about what they gain. Lower the load on "
        "this replica, or num_speculative_tokens if you have fixed the width."
    )
