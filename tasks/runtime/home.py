"""LMCORE_HOME, where Prefect's state lives, and the settings that make a server there safe."""

import os
import secrets
from pathlib import Path

from lmcore.base.errors import InputError

LOOPBACK = "127.0.0.1"
RECORD_EVERY_SECONDS = 1
OWN_SERVER_VARIABLE = "LMCORE_OWN_SERVER"  # set where the database is the one in LMCORE_HOME
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

# Seconds between the rounds of Prefect's services. At its defaults of 5 to 20, they keep a server from being idle.
SERVICE_ROUNDS = {
    "SCHEDULER_RECENT_DEPLOYMENTS": 10,
    "LATE_RUNS": 30,
    "PAUSE_EXPIRATIONS": 30,
    "CANCELLATION_CLEANUP": 60,
    "CLEANUP_RECONCILER": 60,
    "FOREMAN": 60,
    "REPOSSESSOR": 60,
}


def home() -> Path:
    """Return the folder of lmcore's state, creating it if need be."""
    path = Path(os.environ.get("LMCORE_HOME") or "~/.lmcore").expanduser().absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot use {path} for lmcore's state: {error.strerror}. Set LMCORE_HOME."
        ) from None
    return path


def credentials() -> str:
    """Return `user:password`. It is made on first use, in a file that only its owner can read."""
    path = home() / "auth"
    if not path.exists():
        draft = path.with_name(f"auth.{os.getpid()}")
        with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(f"lmcore:{secrets.token_urlsafe(24)}\n")
        try:
            os.link(draft, path)  # unlike a rename, this lets the first of two processes win
        except FileExistsError:
            pass
        finally:
            draft.unlink()
    path.chmod(0o600)
    user, _, password = path.read_text().strip().partition(":")
    if not user or not password:
        raise InputError(f"{path} should hold user:password. Delete it to get a new one.")
    return f"{user}:{password}"


def client_environment(port: int) -> dict[str, str]:
    # A proxy must not see the password.
    no_proxy = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK]))
    return {
        **NO_TELEMETRY,
        OWN_SERVER_VARIABLE: "1",
        "PREFECT_HOME": str(home()),
        "PREFECT_API_URL": f"http://{LOOPBACK}:{port}/api",
        "PREFECT_API_AUTH_STRING": credentials(),
        "NO_PROXY": no_proxy,
        "no_proxy": no_proxy,
    }


def server_environment(port: int) -> dict[str, str]:
    return {
        **client_environment(port),
        **{
            f"PREFECT_SERVER_SERVICES_{name}_LOOP_SECONDS": str(every)
            for name, every in SERVICE_ROUNDS.items()
        },
        "PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY": "PT30S",
        "PREFECT_SERVER_API_AUTH_STRING": credentials(),
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://{LOOPBACK}:{port}",
        "LMCORE_HOME": str(home()),
        # One at a time, recording a task's states costs the server more than many a task does.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "500",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": str(RECORD_EVERY_SECONDS),
        # Events are most of what a run stores, and its tasks and logs say the same.
        "PREFECT_SERVER_EVENTS_RETENTION_PERIOD": "P1D",
        "PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED": "events,orphans",
        "PREFECT_SERVER_UI_API_URL": "/api",  # so that it works as localhost, and through a tunnel
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home() / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    }
