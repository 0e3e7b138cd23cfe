"""A small EAGLE-3 head of our own, since a comparison of heads needs a trained one."""
