"""The Prefect server, and `lmcore serve`, which runs recipes on their schedules."""
