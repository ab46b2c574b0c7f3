"""The examples in deploy/. cron's line and the Flex launcher run; Docker, gcloud and Kubernetes do not."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import pytest
import yaml
from google.cloud import dataflow as api
from runners.mock_dataflow import graph_of, run_graph

from tokenmill.cli.main import make_parser
from tokenmill.cli.runner_flags import runner_of
from tokenmill.pipelines.runners import beam_options, spark
from tokenmill.reader import Dataset
from tokenmill.schemas import Export, InputError, UsageError
from tokenmill.storage import files

from servers import gcs  # noqa: F401
from support import ROOT, build_from, build_texts, jsonl, make_texts, texts_of, write

pytestmark = pytest.mark.slow

DEPLOY = ROOT / "deploy"


def recorded(tmp_path, programs, command, failing="", **variables):
    """Run a script with stand-ins for some programs, and return its status and their arguments."""
    for program in programs:
        script = f'#!/bin/sh\nprintf "%s\\0" {program} "$@" END >> "{tmp_path}/calls"\n[ "$1" != "{failing}" ]\n'
        write(tmp_path / "bin" / program, script.encode()).chmod(0o755)
    status = subprocess.call(command, env=variables | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"})
    return status, [call.split("\0")[:-1] for call in (tmp_path / "calls").read_text().split("END\0")[:-1]]


def launch(monkeypatch, dataflow, template, *parameters):
    """Run the template's file with what Dataflow's launcher passes, and then the job that it leaves."""
    passed = ["--runner=DataflowRunner", "--job_name=weekly", f"--template_location={template}", "--of_the_future=1"]
    monkeypatch.setattr(sys, "argv", ["launcher.py", *parameters, *passed, *dataflow.options])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(DEPLOY / "dataflow/launcher.py", run_name="__main__")
    if template.exists():
        job = json.loads(template.read_text())
        assert job["name"] == "weekly"
        run_graph(graph_of(job))
        template.unlink()
    else:
        assert stop.value.code
    return stop.value.code


def test_each_launch_of_the_template_lists_the_sources_anew(gcs, dataflow, monkeypatch, capsys, tmp_path):  # noqa: F811
    template, dataset = tmp_path / "job_object", "--dataset=gs://bucket/out"
    files.write("gs://bucket/in/a.jsonl", jsonl(["first"]))
    build_from("gs://bucket/in", "gs://bucket/out", exports=(Export(format="llmc", out="gs://bucket/llmc"),))
    files.write("gs://bucket/in/b.jsonl", jsonl(["second"]))
    for _ in range(2):
        assert launch(monkeypatch, dataflow, template, dataset) == 0
        assert files.read("gs://bucket/llmc/latest.txt") == b"versions/000002\n"
        assert Dataset.open("gs://bucket/out").manifest.version == 2
    assert texts_of(Dataset.open("gs://bucket/out")) == ["first", "second"]

    files.remove_folder("gs://bucket/llmc")
    assert launch(monkeypatch, dataflow, template, dataset) == 1
    assert "is up to date, but the llmc export" in capsys.readouterr().err

    files.remove(["gs://bucket/in/a.jsonl"])
    with pytest.raises(InputError, match="would lose 1 of 2"):
        launch(monkeypatch, dataflow, template, dataset, "--max_removed=10")
    assert not dataflow.jobs


def test_an_export_that_cannot_be_written_stops_no_refresh(dataflow, monkeypatch, tmp_path, gcs):  # noqa: F811
    files.write("gs://bucket/in/a.jsonl", jsonl(["first"]))
    with pytest.raises(UsageError, match="is committed, but the megatron export"):
        build_from("gs://bucket/in", "gs://bucket/out", exports=(Export(format="megatron", out="gs://bucket/m"),))
    files.write("gs://bucket/in/b.jsonl", jsonl(["second"]))
    launch(monkeypatch, dataflow, tmp_path / "job_object", "--dataset=gs://bucket/out")
    assert texts_of(Dataset.open("gs://bucket/out")) == ["first", "second"]


def test_the_scheduler_sends_a_request_that_dataflows_own_schema_accepts(tmp_path):
    variables = {"PROJECT": "p", "REGION": "r", "IMAGES": "images", "FOLDER": "gs://b/df", "ACCOUNT": "a@example.com"}
    script = DEPLOY / "dataflow/schedule"
    status, calls = recorded(tmp_path, ["docker", "gcloud"], [script], DATASET="gs://b/web", **variables)
    assert status == 0
    request = api.LaunchFlexTemplateRequest.from_json(calls[-1][-1]).launch_parameter
    assert request.container_spec_gcs_path == calls[-2][4]
    assert ["docker", "push", request.parameters["sdk_container_image"]] in calls

    described = json.loads((DEPLOY / "dataflow/metadata.json").read_text())
    described.pop("streaming")
    for parameter in api.TemplateMetadata.from_json(json.dumps(described)).parameters:
        value = request.parameters.get(parameter.name, "5" if parameter.is_optional else "")
        assert re.fullmatch(parameter.regexes[0], value)


def test_the_images_have_this_beam_and_name_files_that_exist():
    text = (DEPLOY / "dataflow/Dockerfile").read_text()
    assert f"_sdk:{beam.__version__} " in text
    text += "".join((DEPLOY / name).read_text() for name in ("kubernetes/Dockerfile", "kubernetes/cronjob.yaml"))
    paths = re.findall(r"/opt/tokenmill/(\w[\w/.]*)", text)
    assert len(paths) >= 4
    assert all((ROOT / path).is_file() for path in paths)


def test_the_cronjobs_commands_parse_and_point_executors_at_the_pod(tmp_path):
    job = yaml.safe_load((DEPLOY / "kubernetes/cronjob.yaml").read_text())
    (container,) = job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    assert [variable["name"] for variable in container["env"]] == ["TOKENMILL_ALLOW_CODE", "POD_IP"]
    command = [
        word.replace("/opt/tokenmill", str(ROOT)).replace("$(POD_IP)", "192.0.2.7")
        for word in container["command"] + container["args"]
    ]
    _, calls = recorded(tmp_path, ["tokenmill"], command)
    assert [call[1] for call in calls] == ["refresh", "verify", "gc"]
    for _, *words in calls[:2]:
        arguments = make_parser().parse_args(words[: words.index("--")])
        arguments.beam_options = words[words.index("--") + 1 :]
        runner = runner_of(arguments)
        assert beam_options.unknown_options(runner.beam_options) <= set(spark.OWN_OPTIONS)
        assert spark.configuration(runner, 64, 0)["spark.driver.host"] == "192.0.2.7"


def test_old_versions_stay_when_the_new_one_fails_to_verify(tmp_path):
    status, calls = recorded(tmp_path, ["tokenmill"], [DEPLOY / "cron/refresh", "web"], failing="verify")
    assert (status, [call[1] for call in calls]) == (1, ["refresh", "verify"])


def test_the_crontabs_line_refreshes_in_crons_bare_environment(tmp_path):
    build_texts(tmp_path, make_texts(20))
    write(tmp_path / "in" / "b.jsonl", ["this week"])
    text = (DEPLOY / "cron/crontab").read_text().replace("/opt/tokenmill/.venv/bin", str(Path(sys.executable).parent))
    *_, path, _, _, line = (
        text.replace("/opt/tokenmill", str(ROOT)).replace("/data/tokens/web", f"{tmp_path}/out").splitlines()
    )
    environment = {"PATH": path.removeprefix("PATH="), "HOME": str(tmp_path)}
    subprocess.run(["/bin/sh", "-c", line.split(maxsplit=5)[5]], env=environment, cwd=tmp_path, check=True)
    assert texts_of(Dataset.open(tmp_path / "out"))[-1] == "this week"
