"""Training runs: their settings and records, and which of them is the model."""
