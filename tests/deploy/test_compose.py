"""The compose files, as docker-compose itself reads them. No engine runs here: see tests/stack/."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import yaml

import gnnserve
from gnnserve.config import Config
from tests.servers import ROOT
from tests.stack.compose import REPLICAS, copy_project
from tests.waiting import run

GPU = "docker-compose.gpu.yml"
COMBINATIONS = [[], [GPU], [REPLICAS], [GPU, REPLICAS], [REPLICAS, GPU]]


@pytest.fixture
def project(tmp_path):
    return copy_project(tmp_path / "project")


@pytest.fixture
def compose(program, project):
    def services(*overrides, **env):
        files = [f"--file={name}" for name in ("docker-compose.yml", *overrides)]
        command = [program("docker-compose"), *files, "config", "--format=json"]
        finished = run(*command, cwd=project, env={"PATH": os.environ["PATH"], **env})
        assert (finished.returncode, finished.stderr) == (0, "")
        return json.loads(finished.stdout)["services"]

    return services


@pytest.mark.parametrize("overrides", COMBINATIONS)
def test_images_are_pinned_ports_are_local_and_every_mount_exists(compose, overrides):
    services = compose(*overrides, POSTGRES_PASSWORD="chosen")
    assert set(services) >= {"gnnserve", "prometheus", "grafana"}
    assert gnnserve.__version__ in services["gnnserve"]["image"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)
    for service in services.values():
        assert re.search(r":v?\d+\.\d+", service["image"])
        assert service["read_only"]
        assert [each for each in service["volumes"] if each["type"] == "volume"]
        for mount in (each for each in service["volumes"] if each["type"] == "bind"):
            assert Path(mount["source"]).is_dir()
            assert mount["read_only"]


def servers_of(services):
    return {name: each for name, each in services.items() if name.startswith("gnnserve")}


@pytest.mark.parametrize("overrides", COMBINATIONS)
def test_every_server_gets_a_gpu_if_the_gpu_file_is_named(compose, overrides):
    servers = servers_of(compose(*overrides, POSTGRES_PASSWORD="chosen"))
    assert len(servers) == (2 if REPLICAS in overrides else 1)
    variant = "cuda" if GPU in overrides else "cpu"
    assert servers["gnnserve"]["build"]["args"]["VARIANT"] == variant
    for server in servers.values():
        assert server["image"].endswith(variant)
        if GPU in overrides:
            [device] = server["deploy"]["resources"]["reservations"]["devices"]
            assert device["capabilities"] == ["gpu"]
            assert server["environment"]["GNNSERVE_DEVICE"] == "cuda"
        else:
            assert "deploy" not in server


def test_another_cuda_version_is_built_under_a_tag_of_its_own(compose):
    server = compose(GPU, IMAGE_CUDA="12.6")["gnnserve"]
    assert server["build"]["args"] == {"VARIANT": "cuda", "CUDA": "12.6"}
    assert server["image"].endswith("-cuda12.6")


@pytest.mark.parametrize("overrides", COMBINATIONS)
def test_settings_and_secrets_reach_every_server_whatever_files_are_named(
    compose, project, overrides
):
    settings = {"GNNSERVE_TLS_CERT": "/secrets/server.pem", "GNNSERVE_WRITE_TOKEN": "w"}
    settings |= {"GNNSERVE_DEVICE": "cuda:0", "GNNSERVE_DATABASE": "postgresql://elsewhere/log"}
    lines = [f"{name}={value}\n" for name, value in settings.items()]
    (project / ".env").write_text("".join([*lines, "POSTGRES_PASSWORD=chosen\n"]))
    for server in servers_of(compose(*overrides)).values():
        assert settings.items() <= server["environment"].items()
        mounts = {each["target"]: each["source"] for each in server["volumes"]}
        assert Path(mounts["/secrets"]) == project / "deploy/secrets"


def test_two_replicas_share_a_database_and_nothing_else_and_both_are_scraped(compose):
    services = compose(REPLICAS, POSTGRES_PASSWORD="a/b@c")
    replicas = servers_of(services)
    first, second = replicas.values()
    for key in ("image", "entrypoint", "environment"):
        assert first[key] == second[key]
    given, database = first["environment"], services["postgres"]["environment"]
    assert given["PGPASSWORD"] == database["POSTGRES_PASSWORD"] == "a/b@c"
    assert Config.parse({}, given).database.startswith(f"postgresql://{database['POSTGRES_USER']}@")
    mounts = [mount for each in replicas.values() for mount in each["volumes"]]
    assert len({mount["source"] for mount in mounts if mount["target"] == "/state"}) == 2

    file = services["prometheus"]["command"][0].replace("--config.file=/etc", "deploy")
    [job] = yaml.safe_load((ROOT / file).read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"{name}:9551" for name in replicas]}]


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        ({}, ["demo", "--state-dir", "/state/demo"]),
        ({"BUNDLE": "m/a b/"}, ["serve", "/bundle", "--state-dir", "/state/bundles/a b"]),
    ],
)
def test_one_variable_serves_a_bundle_with_state_of_its_own(
    compose, project, tmp_path, env, arguments
):
    service = compose(**env)["gnnserve"]
    [mounted] = (each["source"] for each in service["volumes"] if each["target"] == "/bundle")
    assert Path(mounted) == project / env.get("BUNDLE", "examples")

    echo = tmp_path / "gnnserve"
    echo.write_text(f"#!{sys.executable}\nimport sys; print(sys.argv[1:])")
    echo.chmod(0o755)
    entrypoint = [part.replace("$$", "$") for part in service["entrypoint"]]
    inside = {"PATH": f"{tmp_path}:{os.defpath}", "BUNDLE": service["environment"]["BUNDLE"]}
    assert run(*entrypoint, env=inside).stdout == f"{arguments}\n"
