"""The drafter process: a vLLM model, its paged KV and the loop over its trees."""
