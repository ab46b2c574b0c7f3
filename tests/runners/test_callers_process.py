"""The Python API leaves the caller's process as it found it, and prints nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

GOOD, BAD, FATAL = '"text"', "5", '"kill the worker"'


def outcomes(folder, *words, prefix=()):
    command = [*prefix, sys.executable, Path(__file__).with_name("caller.py"), *words]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert [changed for _, changed in reports] == [[]] * len(reports)
    return [outcome for outcome, _ in reports]


@pytest.mark.parametrize("runner", ["local", "DirectRunner"])
def test_after_a_success_and_a_failure_in_the_callers_process(tmp_path, runner):
    success, failure = outcomes(tmp_path, runner, "1", GOOD, BAD)
    assert success == "committed"
    assert failure.startswith("InputError: ")


def test_after_a_success_a_failure_and_a_killed_worker(tmp_path):
    success, failure, killed = outcomes(tmp_path, "local", "2", GOOD, BAD, FATAL)
    assert success == "committed"
    assert failure.startswith("InputError: ")
    assert killed.startswith("JobError: worker process ")


@pytest.mark.slow
def test_after_the_same_on_prism(isolated, tmp_path):
    success, failure, killed = outcomes(tmp_path, "prism", "1", GOOD, BAD, FATAL, prefix=isolated)
    assert success == "committed"
    assert failure.startswith("InputError: ")
    assert killed.startswith("JobError: Prism or its Python worker was killed")
