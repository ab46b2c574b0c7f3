import gc
import os
import signal

# These must be set before the clients are imported. They keep every test away from cloud and metadata addresses.
os.environ.update(
    GCSFS_NO_TELEMETRY="1",
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    OPENBLAS_NUM_THREADS="1",
)

import hypothesis
import pytest

from tokenmill.cli.main import main

gc.set_threshold(200_000, 20, 100)
# A shell's background jobs ignore Ctrl-C, and the commands that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything that a test needs, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("TOKENMILL_NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command in this process. Returns its status, stdout and stderr."""
    # On a busy machine, a line of progress would otherwise turn up in stderr.
    monkeypatch.setattr("tokenmill.cli.progress._LINE_SECONDS", float("inf"))

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
