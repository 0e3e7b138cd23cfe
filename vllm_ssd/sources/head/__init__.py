"""Drafts from one of vLLM's heads and from matches, all on the device."""
