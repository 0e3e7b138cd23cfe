"""Every private vLLM name that the package reads, wraps or replaces.

Each module checks its names as it is first imported, which is while an engine starts.
For each name that is wrapped or replaced, `patches/` has the diff that gives vLLM a
hook; with that applied, the hook is used instead.
"""
