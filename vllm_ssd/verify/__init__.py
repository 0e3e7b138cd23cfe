"""How the target verifies a draft."""
