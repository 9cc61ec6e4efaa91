"""Training runs: their settings, their records and their schedule."""
