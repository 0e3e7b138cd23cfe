"""Judges the rule on simulated time. See docs/replay.md."""
