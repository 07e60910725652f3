"""Real servers on free loopback ports: in this process, or as the command."""

import asyncio
import io
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import urllib.request
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import gnnserve
from gnnserve.cli import main
from gnnserve.config import Config
from gnnserve.frontend.server import Server
from gnnserve.storage.bundle import load_bundle
from gnnserve_client import AsyncClient, Client
from tests.devices import HAS_REAL_GPU
from tests.waiting import PATIENCE_SECONDS, wait_until

ROOT = Path(__file__).parents[1]
GNNSERVE = [sys.executable, "-X", "faulthandler", "-m", "gnnserve"]
TRITON_PYTHON = ROOT / ".tools/tritonclient/bin/python"

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url):
    with _direct.open(url, timeout=10) as response:
        return response.read().decode()


def with_gpu(module):
    """The command and the environment that run a module on the GPU, or else on the stand-in."""
    runner = [] if HAS_REAL_GPU else ["tests.standin"]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-X", "faulthandler", "-m", *runner, module]
    return command, os.environ | {"PYTHONPATH": path}


def cli(*arguments, env=None, cwd="."):
    """Run a `gnnserve` command that ends by itself, in this process, to save the imports."""
    words, stdout, stderr = ["gnnserve", *map(str, arguments)], io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", words),
        mock.patch.dict(os.environ, env or {}, clear=env is not None),
        _logging_as_it_was(),
        chdir(cwd),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as exited,
    ):
        main()
    code = exited.value.code or 0
    if isinstance(code, str):  # Python prints such a code, and exits with 1.
        print(code, file=stderr)
        code = 1
    return subprocess.CompletedProcess(words, code, stdout.getvalue(), stderr.getvalue())


@contextmanager
def _logging_as_it_was():
    ours = logging.getLogger("gnnserve")
    level = ours.level
    try:
        with mock.patch.object(logging.root, "handlers", []):
            yield
    finally:
        ours.setLevel(level)
        logging.captureWarnings(False)


class Blocking:
    """An AsyncClient that is called like a Client."""

    def __init__(self, *args, **options):
        self._runner, self._client = asyncio.Runner(), AsyncClient(*args, **options)

    def __getattr__(self, name):
        def call(*args, **options):
            result = getattr(self._client, name)(*args, **options)
            return self._runner.run(result) if asyncio.iscoroutine(result) else result

        return call


class _Endpoints(ExitStack):
    def samples(self):
        text = fetch(f"http://{self.metrics_address}/metrics")
        return [s for family in text_string_to_metric_families(text) for s in family.samples]

    def metric(self, name, **labels):
        matching = (
            s for s in self.samples() if s.name == name and labels.items() <= s.labels.items()
        )
        return sum(sample.value for sample in matching)

    def lookups(self, cache, result):
        return self.metric("gnnserve_cache_lookups_total", cache=cache, result=result)

    def watch_health(self):
        with grpc.insecure_channel(self.address) as channel:
            stub, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
            for response in stub.Watch(request, PATIENCE_SECONDS):
                yield health_pb2.HealthCheckResponse.ServingStatus.Name(response.status)

    def predict(self, ids, **options):
        return self.client.predict(ids, **options).outputs


class _InProcess(_Endpoints):
    def __init__(self, start, options):
        super().__init__()
        client_options = options.pop("client", {})
        # Audits are off, because one would mend a wrong answer before a test could see it.
        defaults = {"port": 0, "metrics_port": 0, "device": "cpu", "audit_share": 0}
        self.server = self.enter_context(start(defaults | options))
        self.address, self.metrics_address = self.server.address, self.server.metrics_address
        self.http_address = self.server.http_address
        self.client = self.enter_context(Client(self.address, **client_options))


class Served(_InProcess):
    """`gnnserve.serve`, with a client that takes the options in `client`."""

    def __init__(self, model, data, **options):
        super().__init__(lambda all_options: gnnserve.serve(model, data, **all_options), options)


class ServedBundle(_InProcess):
    """What `gnnserve serve` does, without the seconds that a new process takes to import torch."""

    def __init__(self, path, **flags):
        super().__init__(
            lambda given: Server(lambda: load_bundle(Path(path)), Config.parse(given)), flags
        )


class Command(_Endpoints):
    """`gnnserve ...` in a process of its own, with a client once it listens."""

    def __init__(self, *arguments, ready=True, env=None, cwd=None):
        super().__init__()
        command, base = with_gpu("gnnserve") if "cuda" in arguments else (GNNSERVE, os.environ)
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={**base, "GNNSERVE_PORT": "0", "GNNSERVE_METRICS_PORT": "0", **(env or {})},
            cwd=cwd,
        )
        self.callback(self.process.wait)
        self.callback(self.process.kill)
        self.output = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        try:
            self.address = self.wait_for(r"Listening on (\S+),")[1]
            self.client = self.enter_context(Client(self.address))
            if ready:
                self.metrics_address = self.wait_for(r"metrics at http://([^\s/]+)/metrics")[1]
        except BaseException:
            self.close()
            raise

    def wait_for(self, pattern):
        wait_until(lambda: re.search(pattern, self.output) or not self._reader.is_alive())
        match = re.search(pattern, self.output)
        assert match, self.output
        return match

    def exit_code(self):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(PATIENCE_SECONDS)
        self.process.send_signal(signal.SIGABRT)  # if it hangs, this prints where
        self._reader.join(PATIENCE_SECONDS)
        assert self.process.wait(PATIENCE_SECONDS) != -signal.SIGABRT, self.output
        return self.process.returncode

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.output += line
