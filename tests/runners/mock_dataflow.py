"""A stand-in for the Dataflow service on 127.0.0.1, which runs a staged graph on Beam's Python engine.

As a script, it runs the graph in the file that is its argument.
"""

import json
import sys
import traceback
from pathlib import Path

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner.fn_runner import FnApiRunner


def graph_of(job):
    return job["environment"]["sdkPipelineOptions"]["options"]["pipelineUrl"]


def run_graph(path):
    graph = beam_runner_api_pb2.Pipeline.FromString(Path(path).read_bytes())
    for environment in graph.components.environments.values():
        environment.urn, environment.payload = "beam:env:embedded_python:v1", b""
    FnApiRunner().run_via_runner_api(graph, PipelineOptions([]))


class Jobs:
    """For a handler of tests/servers.py. A job runs when it is first polled, unless `server.state` is preset."""

    def answer(self, **fields):
        self.reply(200, json.dumps(fields).encode(), {"Content-Type": "application/json"})

    def do_POST(self):
        job = json.loads(self.body)
        if self.server.refusal:
            return self.reply(403, json.dumps({"error": {"code": 403, "message": self.server.refusal}}).encode())
        self.server.jobs.append(job)
        return self.answer(id="job-1", name=job["name"], currentState="JOB_STATE_PENDING")

    def do_PUT(self):
        self.server.state = "JOB_STATE_CANCELLED"
        self.answer(id="job-1", currentState=self.server.state)

    def do_GET(self):
        server = self.server
        if "/messages" in self.path:
            message = {"time": "2026-01-01T00:00:00Z", "messageImportance": "JOB_MESSAGE_ERROR"}
            # The service's messages come later than its states.
            is_early = sum("/messages" in path for _, path, _ in server.requests) < 2
            return self.answer(jobMessages=[message | {"messageText": text} for text in server.errors * (not is_early)])
        if not server.state:
            try:
                run_graph(graph_of(server.jobs[-1]))
                server.state = "JOB_STATE_DONE"
            except Exception:
                server.errors.append(traceback.format_exc())
                server.state = "JOB_STATE_FAILED"
        return self.answer(id="job-1", currentState=server.state)


if __name__ == "__main__":
    run_graph(sys.argv[1])
