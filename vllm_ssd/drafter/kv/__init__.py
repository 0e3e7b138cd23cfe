"""The drafter's KV cache."""
