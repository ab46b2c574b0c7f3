"""Spark: the job goes to spark-submit as a jar, and executors start their Python workers as processes.

Beam's job server would do the same from behind a port that takes anyone's jobs. Its jar can also run one stored
pipeline and exit, which needs no port and no time-out, and lets Spark's own configuration apply.
"""

import json
import logging
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import zipfile
from collections import deque
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.portable_runner import JobServiceHandle, PortableRunner
from google.protobuf import json_format  # type: ignore[import-untyped, unused-ignore]

from tokenmill.pipelines.runners import Construct, Runner, worker_command
from tokenmill.pipelines.runners.beam_options import check_spelling, run_pipeline, with_worker_command
from tokenmill.pipelines.runners.settings import setup_file, setup_folder
from tokenmill.schemas.errors import JobError, TokenmillError, UsageError, recovered

OWN_OPTIONS = ("conf", "app_name", "storage_level", "load_balance_bundles", "cache_disabled")
"""spark-submit's --conf, and the options of Beam's Java runner that its Python SDK does not know."""

# A task's output is held in its executor's heap, and is some MB of keys for each GB of text.
_TASK_BYTES = 1 << 30
_CLUSTER_TASK_BYTES = 64 << 20
_BYTES_PER_HEAP_GB = 1 << 44
_MAIN_CLASS = "org.apache.beam.runners.spark.SparkPipelineRunner"
_FINISHED = re.compile(r"SparkPipelineRunner: Job \S+ finished successfully")
_STARVED = "Initial job has not accepted any resources"
_FAILED = 'Exception in thread "main" '
_CAUSE = re.compile(r"^(?:Caused by: )?[\w$.]*(?:Exception|Error): (.+)$", re.MULTILINE)
_log = logging.getLogger("tokenmill.spark")


def find_installation(runner: Runner) -> tuple[Path, Path]:
    """Return Spark's folder and the jar of Beam's runner, or raise a UsageError that says what to install."""
    folder = setup_folder("spark")
    home = Path(os.environ.get("SPARK_HOME") or folder / "pyspark")
    jar = Path(runner.option("spark_job_server_jar") or folder / f"job-server-{beam.__version__}.jar")
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        raise UsageError("--runner spark needs Java 17, and there is no java on PATH and no JAVA_HOME.")
    setup_file("spark", home / "bin" / "spark-submit", "set SPARK_HOME")
    return home.absolute(), setup_file("spark", jar, "give --spark_job_server_jar")


def check(runner: Runner) -> None:
    """Refuse unknown options, wrong settings and a missing installation."""
    check_spelling(runner, OWN_OPTIONS)
    configuration(runner, 1, 0)
    find_installation(runner)


def _master(runner: Runner, workers: int) -> str:
    return runner.option("spark_master_url") or f"local[{workers}]"


def configuration(runner: Runner, workers: int, weight: int) -> dict[str, str]:
    """Return Spark's settings: tokenmill's defaults, overridden by the user's --conf."""
    if wrong := [value for value in runner.values("conf") if "=" not in value]:
        raise UsageError(f'--conf takes NAME=VALUE, as in spark.executor.memory=2g, not "{wrong[0]}".')
    given = {name: value for name, _, value in (pair.partition("=") for pair in runner.values("conf"))}
    master = _master(runner, workers)
    local = re.match(r"local(?:$|\[(\d+|\*))", master)
    cores = given.get("spark.executor.cores", "1")
    if local and local[1] == "*":
        cores = str(os.cpu_count())
    elif local:
        cores = local[1] or "1"
    if not cores.isdecimal() or not int(cores):
        raise UsageError(f'Spark\'s number of cores must be at least 1, not "{cores}".')
    if local:
        tasks = 2 * int(cores)
    elif runner.workers:
        tasks = 2 * runner.workers
    else:  # A cluster's size is not known before the job starts, so the input's size decides.
        tasks = min(2 + weight // _CLUSTER_TASK_BYTES, 2048)
    extra_heap = weight // _BYTES_PER_HEAP_GB
    defaults = {
        "spark.executor.cores": cores,
        "spark.default.parallelism": str(max(tasks, weight // _TASK_BYTES)),
        # Side inputs pass through the driver to an executor, and grow by some MB for each TB.
        "spark.driver.memory": f"{2 + extra_heap}g",
        "spark.executor.memory": f"{int(cores) + extra_heap}g",
        "spark.driver.maxResultSize": "0",
        # Python does the work outside the heap, and YARN and Kubernetes count its memory here.
        "spark.executor.memoryOverhead": f"{2 * int(cores)}g",
        "spark.locality.wait": "0",
        "spark.ui.enabled": "false",
    }
    if runner.workers and not local:
        executors = math.ceil(runner.workers / int(cores))
        defaults |= {"spark.cores.max": str(executors * int(cores)), "spark.executor.instances": str(executors)}
    if _on_this_machine(master):
        defaults |= {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
    return defaults | given


def _on_this_machine(master: str) -> bool:
    return master.startswith(("local", "spark://127.0.0.1:", "spark://localhost:"))


def beam_options(runner: Runner, master: str, cores: str) -> PipelineOptions:
    """Return Beam's options for executors with this many cores. The user's options override the defaults."""
    defaults = [
        f"--spark_master_url={master}",
        "--app_name=tokenmill",
        # One Python process for each core, kept from stage to stage.
        f"--sdk_worker_parallelism={cores}",
        f"--environment_cache_millis={24 * 3600 * 1000}",
    ]
    return with_worker_command(runner, defaults)


def write_job(path: Path, construct: Construct, options: PipelineOptions, beam_jar: Path) -> None:
    """Write a jar that holds the graph and its options where Beam's Java runner looks for them."""

    class JarWriter(JobServiceHandle):
        def submit(self, pipeline: Any) -> tuple[None, tuple[()], tuple[()]]:
            # Left to itself, the runner sends executors its whole class path, Spark included.
            java = {"storage_level": "MEMORY_AND_DISK", "load_balance_bundles": True, "files_to_stage": [str(beam_jar)]}
            given = options.get_all_options(drop_default=True, retain_unknown_options=True)
            stored = {
                "pipeline.json": pipeline,
                "pipeline-options.json": self.encode_pipeline_options(java | given | {"runner": None}),
            }
            with zipfile.ZipFile(path, "w") as jar:
                jar.writestr("BEAM-PIPELINE/pipeline-manifest.json", json.dumps({"defaultJobName": "job"}))
                for name, message in stored.items():
                    jar.writestr(f"BEAM-PIPELINE/job/{name}", json_format.MessageToJson(message))
            return None, (), ()  # No job has started, so there is no id, and no stream of messages or states.

    class Recorder(PortableRunner):
        def create_job_service(self, options: PipelineOptions) -> JobServiceHandle:
            return JarWriter(None, options)

    run_pipeline(construct, Recorder(), options)


def run(construct: Construct, runner: Runner, weight: int) -> None:
    """Run the job with spark-submit, and wait for it."""
    workers = runner.processes(weight)
    home, jar = find_installation(runner)
    master = _master(runner, workers)
    settings = configuration(runner, workers, weight)
    environment = {"SPARK_LOCAL_IP": "127.0.0.1"} if _on_this_machine(master) else {}
    environment |= dict(os.environ) | {"SPARK_HOME": str(home)}
    with tempfile.TemporaryDirectory(prefix="tokenmill-spark-") as folder:
        job = Path(folder, "job.jar")
        write_job(job, construct, beam_options(runner, master, settings["spark.executor.cores"]), jar)
        command = [
            *(str(home / "bin" / "spark-submit"), "--master", master, "--deploy-mode", "client"),
            *(word for name, value in settings.items() for word in ("--conf", f"{name}={value}")),
            *("--class", _MAIN_CLASS, "--jars", str(job), str(jar)),
        ]
        with subprocess.Popen(command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT) as driver:
            try:
                _follow(driver)
            finally:
                driver.terminate()


def _follow(driver: subprocess.Popen[bytes]) -> None:
    """Forward the driver's log until it shows the job's outcome.

    Waiting for the process to exit would take a minute longer, since Beam's idle threads keep the JVM alive.
    """
    tail: deque[str] = deque(maxlen=2000)
    starved = False
    for line in (data.decode(errors="replace") for data in driver.stdout or ()):
        _log.info(line.rstrip())
        tail.append(line)
        if _FINISHED.search(line):
            return
        if line.startswith(_FAILED):
            threading.Timer(1, driver.terminate).start()
        if _STARVED in line and not starved:
            starved = True
            print("note: waiting for the Spark cluster to offer cores and memory for an executor.", file=sys.stderr)
    if status := driver.wait():
        log = "".join(tail)
        raise failure(log, status) from RuntimeError(log)


def failure(log: str, status: int) -> TokenmillError:
    """Return the cause of the driver's last exception. Earlier exceptions may have been retried with success."""
    _, raised, trace = log.rpartition(_FAILED)
    if error := recovered(trace):
        return error
    died = re.search(r"Process died with exit code (\d+)", trace)
    if died and (error := worker_command.mismatch_error(int(died[1]))):
        return error
    if status == -signal.SIGKILL:
        return JobError(
            "Spark's driver or a Python worker in it was killed, perhaps for lack of memory. The same command resumes."
        )
    if "All masters are unresponsive" in log:
        return JobError("the Spark master does not answer. Check --spark_master_url.")
    if missing := re.search(r'Cannot run program "(.*?)"', trace):
        return JobError(
            f"Spark's executors cannot start {missing[1]}. Install tokenmill at that path on every machine, or give "
            "the path that they have with --environment_options=process_command=PATH/tokenmill-worker."
        )
    causes = _CAUSE.findall(trace) if raised else []
    cause = causes[-1][:600] if causes else f"spark-submit ended with status {status}: {log.strip()[-300:]}"
    return JobError(f"the Spark job failed: {cause.rstrip('.')}. TOKENMILL_DEBUG=1 shows Spark's log.")
