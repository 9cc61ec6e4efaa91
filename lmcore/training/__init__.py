"""The trainer, its parts and its loop. contracts.py says how they fit together."""
