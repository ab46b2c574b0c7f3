import shutil
import subprocess

import pytest
from runners.mock_dataflow import Jobs

from tokenmill.pipelines import Runner
from tokenmill.pipelines.runners.prism import find_server
from tokenmill.schemas import UsageError

from servers import Recording, serving


@pytest.fixture
def dataflow(monkeypatch, tmp_path):
    """The mock service. Its `options` are Beam's that lead to it, and stage files in a local folder."""
    monkeypatch.setattr("tokenmill.pipelines.runners.dataflow.POLL_SECONDS", 0.002)
    monkeypatch.setattr("apache_beam.utils.retry.Clock.sleep", lambda *_: None)
    with serving(type("Handler", (Jobs, Recording), {}), monkeypatch) as server:
        server.jobs, server.errors, server.state, server.refusal = [], [], None, None
        (tmp_path / "staging").mkdir()
        server.options = [
            "--project=my-project",
            "--region=europe-west4",
            f"--temp_location={tmp_path / 'staging'}",
            f"--staging_location={tmp_path / 'staging'}",
            "--no_auth",
            # Beam speaks plain HTTP, and leaves out its checks of buckets, only under this name.
            f"--dataflow_endpoint=http://localhost:{server.server_port}",
        ]
        server.flags = ["--runner=dataflow", "--shared-paths", "--", *server.options]
        yield server


@pytest.fixture(scope="session")
def isolated():
    """The words that run a command in a network with only loopback in it.

    tokenmill confines Prism itself. With this around it, a fault in that cannot open a port on the test machine.
    """
    try:
        find_server(Runner(name="prism"))
    except UsageError as error:
        pytest.skip(str(error))
    words = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*words, "true"]).returncode:
        pytest.skip("Prism's tests need a network namespace, from unshare and ip")
    return words
