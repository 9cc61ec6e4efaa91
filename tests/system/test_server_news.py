"""The server tells the supervisor of changes, so that neither has to keep asking."""

import os

from flows.serve.server import Server
from tasks.runtime.home import client_environment

from support import api, wait_for


def test_a_change_to_a_run_is_news_and_a_query_is_not(home, monkeypatch):
    monkeypatch.setenv("LMCORE_HOME", str(home))
    server = Server(role="dashboard")
    try:
        server.wait_until_ready()
        environment = os.environ | client_environment(server.port)
        api(environment, "flow_runs/filter", {})
        api(environment, "deployments/get_scheduled_flow_runs", {"deployment_ids": []})
        api(environment, "health")  # by whose answer those two have ended
        assert not server.has_news()
        flow = api(environment, "flows/", {"name": "news"})
        wait_for(server.has_news, 10)
        assert not server.has_news()
        api(environment, "flow_runs/", {"flow_id": flow["id"], "state": {"type": "COMPLETED"}})
        wait_for(server.has_news, 10)
    finally:
        server.stop()
