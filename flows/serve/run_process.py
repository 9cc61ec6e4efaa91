"""The process of one run that `lmcore serve` started. It stops when its input closes."""

import os
import signal
import sys
from contextlib import suppress
from uuid import UUID

from flows.serve.connection import connected
from flows.serve.server import on_parent_exit
from lmcore.base.errors import LmcoreError
from tasks.runtime.prefect_internals import execute_flow_run


def main(run_id: UUID) -> None:
    on_parent_exit(lambda: os.kill(os.getpid(), signal.SIGTERM))
    with connected() as flows:
        from prefect import get_client

        with get_client(sync_client=True) as client:
            run = client.read_flow_run(run_id)
            flow = getattr(flows, client.read_flow(run.flow_id).name)
        execute_flow_run(flow, run)


if __name__ == "__main__":
    # The run was stopped or deleted, or the server is gone. Its parent says so.
    with suppress(KeyboardInterrupt, LmcoreError):
        main(UUID(sys.argv[1]))
