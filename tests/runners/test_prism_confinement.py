"""Prism starts only in a network namespace of its own. A script stands in for it here, so that nothing listens."""

import os
import subprocess
import sys

import pytest

from tokenmill.pipelines import Runner
from tokenmill.pipelines.runners import by_name, prism_relay
from tokenmill.schemas import UsageError

from support import write


def script(path, commands):
    write(path, f"#!/bin/sh\n{commands}\n".encode()).chmod(0o755)
    return path


@pytest.fixture
def stand_in(tmp_path):
    """It notes its network namespace in a file, and ends."""
    return script(tmp_path / "prism", f"/bin/readlink /proc/self/ns/net > {tmp_path}/namespace; exit 3")


@pytest.fixture
def build_on_prism(cli, tmp_path, stand_in):
    build = ("build", write(tmp_path / "a.jsonl", ["text"]), "--tokenizer=bytes", "--out", tmp_path / "out")
    return lambda: cli(*build, "--runner=prism", "--", f"--prism_location={stand_in}")


def test_prism_gets_a_network_of_its_own_and_a_failed_start_is_reported(isolated, build_on_prism, tmp_path):
    status, _, errors = build_on_prism()
    assert status == 1 and "Prism ended with status 3 as it started" in errors
    namespace = (tmp_path / "namespace").read_text().strip()
    assert namespace.startswith("net:") and namespace != os.readlink("/proc/self/ns/net")


@pytest.mark.parametrize("unshare", [None, "echo 'Operation not permitted' >&2; exit 1"])
def test_prism_does_not_start_where_it_cannot_be_confined(build_on_prism, tmp_path, monkeypatch, unshare):
    if unshare:
        script(tmp_path / "bin/unshare", unshare)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    status, _, errors = build_on_prism()
    assert status == 2 and "cannot make one here" in errors
    assert not (tmp_path / "namespace").exists() and not (tmp_path / "out").exists()


def test_the_relay_starts_nothing_in_a_network_that_is_in_use(isolated, stand_in, tmp_path):
    command = [*isolated, sys.executable, "-I", prism_relay.__file__, tmp_path / "socket", "8073", stand_in]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "not a new network namespace" in done.stderr and not (tmp_path / "namespace").exists()


@pytest.mark.parametrize(
    "name", ["apache_beam.runners.portability.prism_runner.PrismRunner", "apache_beam.runners.DirectRunner"]
)
def test_beams_own_ways_to_start_prism_are_refused(name):
    with pytest.raises(UsageError, match="anyone on the network"):
        by_name.check(Runner(name=name))


def test_a_job_on_prism_takes_only_local_paths():
    Runner(name="prism").check_reachable(["/data"])
    with pytest.raises(UsageError, match="without a network"):
        Runner(name="prism").check_reachable(["/data", "memory://tokens"])
