"""The Python API leaves the caller's process as it found it, and prints nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from apache_beam.options.pipeline_options import PipelineOptions, SetupOptions
from tokenization_support import metaspace_file

from tokenmill.pipelines.runners import Runner, dataflow

pytestmark = pytest.mark.slow

GOOD, BAD, FATAL = '"text"', "5", '"kill the worker"'
FRAGILE = "python:caller:Fragile"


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
    success, failure = outcomes(tmp_path, runner, "1", metaspace_file(tmp_path), GOOD, BAD)
    assert success == "committed"
    assert failure.startswith("InputError: ")


def test_after_a_success_a_failure_and_a_killed_worker(tmp_path):
    success, failure, killed = outcomes(tmp_path, "local", "2", FRAGILE, GOOD, BAD, FATAL)
    assert success == "committed"
    assert failure.startswith("InputError: ")
    assert killed.startswith("JobError: worker process ")


def run_python(folder, program, *words):
    metaspace_file(folder)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    subprocess.run([sys.executable, "-c", program, *words], cwd=folder, env=environment, check=True, timeout=300)


def test_local_workers_encode_on_one_thread(tmp_path):
    metaspace_file(tmp_path)
    assert outcomes(tmp_path, "local", "2", "python:caller:OneThread", GOOD) == ["committed"]


def test_the_command_encodes_on_one_thread(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    words = ["build", "a.txt", "--tokenizer", "python:caller:OneThread", "--out", "out", "--workers", "1"]
    run_python(tmp_path, "from tokenmill.cli.main import run; run()", *words)


def test_a_dataflow_worker_encodes_on_one_thread(tmp_path):
    runner = Runner(name="dataflow", beam_options=("--project=p", "--region=r", "--temp_location=gs://b/tmp"))
    options = PipelineOptions(dataflow.options(runner, "tokenmill.whl"))
    (plugin,) = options.view_as(SetupOptions).beam_plugins
    run_python(tmp_path, f"import {plugin}, caller; caller.OneThread(frozenset()).encode(['text'])")


def test_after_the_same_on_prism(isolated, tmp_path):
    success, failure, killed = outcomes(tmp_path, "prism", "1", FRAGILE, GOOD, BAD, FATAL, prefix=isolated)
    assert success == "committed"
    assert failure.startswith("InputError: ")
    assert killed.startswith("JobError: Prism or its Python worker was killed")
