"""The ways in: Prefect flows, the command line and the server."""
