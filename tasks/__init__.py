"""Thin Prefect tasks, one for each stage. They add retries, progress and reporting to lmcore."""
