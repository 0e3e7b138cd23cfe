"""Drafts from a draft model, which runs in the drafter's process."""
