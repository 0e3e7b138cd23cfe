"""The draft model's pass."""
