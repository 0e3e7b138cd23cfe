"""The work outside the models, timed with the models taken out."""
