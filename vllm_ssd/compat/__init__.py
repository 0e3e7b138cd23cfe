"""Every private vLLM name that the package reads, wraps or replaces.

Each module checks its names while an engine starts, before it first uses them.
For each name that is wrapped or replaced, `patches/` has the diff that would give vLLM
a hook.
"""
