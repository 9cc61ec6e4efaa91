import json
import os
import subprocess
import threading
from pathlib import Path

import pytest
from hypothesis import settings

from flows.serve.server import Server
from tasks.runtime.home import client_environment

from support import LMCORE

pytest_plugins = ["serving"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_second_attempt(monkeypatch):
    """So that a test sees the error that it caused, and at once."""
    monkeypatch.setattr("lmcore.preparation.build.RETRY_PAUSES_SECONDS", ())


@pytest.fixture(scope="session")
def shared():
    """Real data and tokenizers, which are not part of the project."""
    if not os.environ.get("LMCORE_TEST_DATA"):
        pytest.skip("LMCORE_TEST_DATA is not set")
    folder = Path(os.environ["LMCORE_TEST_DATA"]).resolve()
    assert (folder / "data").is_dir(), f"LMCORE_TEST_DATA: {folder} has no data/"
    return folder


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PREFECT")]:
            patch.delenv(name)
        patch.setenv("LMCORE_HOME", str(folder))
        yield folder


@pytest.fixture(scope="session")
def server(home):
    """The environment of a client of the one Prefect server that tests share."""
    running = Server()
    running.wait_until_ready()
    yield os.environ | client_environment(running.port)
    running.stop()


@pytest.fixture
def lmcore(server, tmp_path):
    """Runs the real command and checks its exit status. With --json, returns what it printed, parsed."""

    def run(*arguments, status=0, env=server, command=LMCORE):
        done = subprocess.run(
            [command, *map(str, arguments)],
            capture_output=True,
            text=True,
            env=env,
            cwd=tmp_path,
            timeout=600,
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done

    return run


class S3:
    """moto, with a log of requests and a way to step in before one."""

    def __init__(self):
        from moto.server import create_backend_app

        self.moto, self.requests = create_backend_app("s3"), []
        self.intercept = lambda method, path: None

    def __call__(self, request, respond):
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        self.requests.append((method, path))
        if not self.intercept(method, path):
            return self.moto(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond("503 Slow Down", [("Content-Type", "application/xml")])
        return [b"<Error><Code>SlowDown</Code><Message>Later</Message></Error>"]


@pytest.fixture(scope="session")
def s3():
    import s3fs
    from werkzeug.serving import make_server

    app = S3()
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    app.env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in app.env.items():
            patch.setenv(name, value)
        app.fs = s3fs.S3FileSystem(use_listings_cache=False)
        yield app
    server.shutdown()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the tests so that each shared server starts in one process, and put the slowest groups first."""

    def group(item):
        if "serving" in item.fixturenames:
            return "serving"
        return "prefect" if "home" in item.fixturenames else item.path.stem

    first = ["prefect", "test_faults", "serving", "test_trainer"]
    items.sort(key=lambda item: first.index(group(item)) if group(item) in first else len(first))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
