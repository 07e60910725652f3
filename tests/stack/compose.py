"""The shipped compose files on a Docker engine, in a copy with a project name of its own."""

import json
import os
import shutil
import uuid
from contextlib import AbstractContextManager

from tests.servers import ROOT
from tests.waiting import rounds, run

REPLICAS = "docker-compose.replicas.yml"
ADDRESSES = {"gnnserve": "127.0.0.1:50051", "gnnserve-2": "127.0.0.1:50052"}
SLOW_SECONDS = 900  # A build, a download or a large graph's warm-up may take this long.


def copy_project(folder):
    """Copy what compose reads, without any settings that a developer keeps beside it."""
    for name in ("deploy", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("secrets"))
    (folder / "deploy/secrets").mkdir()
    for name in ("docker-compose.yml", "docker-compose.gpu.yml", REPLICAS):
        shutil.copy(ROOT / name, folder)
    return folder


def output_of(*command, **options):
    finished = run(*command, timeout=SLOW_SECONDS, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


class Stack(AbstractContextManager):
    """At its exit it prints the containers' logs, and removes the containers and their volumes."""

    def __init__(self, folder):
        self.folder = copy_project(folder)
        self._name = f"gnnserve-check-{uuid.uuid4().hex[:8]}"
        self._files = ["docker-compose.yml"]

    def __exit__(self, *exception):
        print(self.compose("logs", "--tail=40"))
        self.compose("down", "--volumes", "--timeout=0")

    def configure(self, *files, **settings):
        """Name more compose files, and write `.env` as the docs tell a user to."""
        self._files += files
        lines = [f"{name}={value}\n" for name, value in settings.items()]
        (self.folder / ".env").write_text("".join(lines))

    def limit_memory(self, size):
        """Limit the first server to this many bytes, page cache included, with no swap."""
        limits = {"services": {"gnnserve": {"mem_limit": size, "memswap_limit": size}}}
        (self.folder / "docker-compose.override.yml").write_text(json.dumps(limits))
        self._files.append("docker-compose.override.yml")

    def compose(self, *words):
        files = [f"--file={name}" for name in self._files]
        # A developer's own settings in the shell would win over those in `.env`.
        env = {k: v for k, v in os.environ.items() if k.startswith(("PATH", "HOME", "DOCKER_"))}
        command = ["docker-compose", f"--project-name={self._name}", *files, *words]
        return output_of(*command, cwd=self.folder, env=env)

    def build(self):
        """Build as compose would. Its own builder needs a newer engine than Debian 12's."""
        service = json.loads(self.compose("config", "--format=json"))["services"]["gnnserve"]
        arguments = [f"--build-arg={k}={v}" for k, v in service["build"]["args"].items()]
        command = ["docker", "build", f"--tag={service['image']}", *arguments, ROOT]
        output_of(*command, env=os.environ | {"DOCKER_BUILDKIT": "1"})

    def up(self, *services):
        """Start these services, and return once Docker's own health checks pass."""
        self.compose("up", "--detach", "--no-build", "--pull=missing", *services)
        for service in services:
            self.wait_healthy(service)

    def wait_healthy(self, service, restarts=0):
        """Wait for a container that Docker has restarted this many times, and no more."""
        for _ in rounds(SLOW_SECONDS, pause=0.5):
            container = self.inspect(service)
            state = container["State"]
            assert container["RestartCount"] <= restarts, state
            assert state["Status"] != "exited", state
            health = state.get("Health", {"Status": "healthy"})["Status"]
            if container["RestartCount"] == restarts and health == "healthy":
                return

    def inspect(self, service):
        container = self.compose("ps", "--all", "--quiet", service).strip()
        return json.loads(output_of("docker", "inspect", container))[0]

    def inside(self, *command, service="gnnserve"):
        return self.compose("exec", "-T", service, *command)
