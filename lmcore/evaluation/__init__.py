"""Scoring models on held-out text, and deciding whether a run becomes the model."""
