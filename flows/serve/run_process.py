"""The process of one run that `lmcore serve` started. It stops when its input closes."""

import os
import signal
import sys
import threading
from contextlib import suppress
from uuid import UUID

from flows.serve.connection import connected
from lmcore.base.errors import LmcoreError


def _stop_with_parent() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def main(id: UUID) -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with connected() as flows:
        from prefect import get_client
        from prefect.flow_engine import run_flow

        with get_client(sync_client=True) as client:
            run = client.read_flow_run(id)
            flow = getattr(flows, client.read_flow(run.flow_id).name)
        run_flow(flow, flow_run=run, return_type="state")


if __name__ == "__main__":
    with suppress(LmcoreError):  # the run is deleted, or the server gone; its parent says so
        main(UUID(sys.argv[1]))
