"""Nodes, chances and matches. Nothing here knows vLLM or a clock."""
