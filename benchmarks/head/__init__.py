"""A small EAGLE-3 head of our own, since a comparison of heads needs a trained one."""

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
