"""The options, and the checks of a pair of models."""
