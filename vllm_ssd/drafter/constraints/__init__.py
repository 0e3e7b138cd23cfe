"""A request's penalties and grammar, applied to each node."""
