"""Measured costs, and the rule that weighs them. Nothing here knows vLLM or a clock."""
