"""The Helm chart, as helm renders it. No cluster runs, so a process stands in for a pod."""

import json
import re
import sys
from pathlib import Path

import pytest
import trustme
import yaml

import gnnserve
from gnnserve_client import AuthError, Client, Tls
from tests.live.logs import new_node
from tests.servers import Command, fetch
from tests.waiting import run

CHART = Path(__file__).parents[2] / "deploy/helm/gnnserve"
REPLICATED = {
    "database": {"secret": "log"},
    "tokens": {"secret": "tokens", "readKey": "read"},
    "tls": {"secret": "certificate", "mutual": True},
    "settings": {"max-ids-per-call": 1_000_000, "cached-loader": False, "memory": "1GiB"},
}
EVERYTHING = REPLICATED | {
    "replicas": 3,
    "image": {"pullSecrets": ["registry"]},
    "bundle": {"volume": {"emptyDir": {}}},
    "gpu": {"enabled": True},
    "state": {"size": "20Gi", "storageClass": "fast"},
    "warmUpMinutes": 90,
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "resources": {"limits": {"memory": "8Gi"}},
    "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
    "runtimeClassName": "nvidia",
    "initContainers": [{"name": "fetch", "image": "fetcher:1"}],
    "serviceAccountName": "reader",
    "podAnnotations": {"team": "fraud"},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
}


@pytest.fixture
def helm(program):
    return lambda *words, values: run(program("helm"), *words, "-f", "-", input=json.dumps(values))


@pytest.fixture
def render(helm):
    def by_kind(values):
        rendered = helm("template", "fraud", CHART, values=values)
        assert rendered.returncode == 0, rendered.stderr
        return {each["kind"]: each for each in yaml.safe_load_all(rendered.stdout) if each}

    return by_kind


def pod_of(objects):
    pod = objects["StatefulSet"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    return pod, container


@pytest.mark.slow_after_first
@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["default", "everything"])
def test_it_passes_lint_and_the_schemas_of_kubernetes(helm, render, tmp_path, values):
    linted = helm("lint", "--strict", CHART, values=values)
    assert linted.returncode == 0, linted.stdout
    (file := tmp_path / "all.yaml").write_text(yaml.safe_dump_all(render(values).values()))
    validate = [sys.executable, "-m", "kubernetes_validate", "--strict", "-k1.25", "-k1.36"]
    checked = run(*validate, file)
    assert checked.returncode == 0, checked.stdout
    passed = set(re.findall(r"passed for resource (\w+)/", checked.stdout))
    assert passed == {"statefulset", "service", "poddisruptionbudget"}  # it knows no ServiceMonitor


def test_its_parts_find_each_other(render):
    objects = render(EVERYTHING)
    group, service, monitor = (objects[k] for k in ("StatefulSet", "Service", "ServiceMonitor"))
    pod, container = pod_of(objects)
    assert service["spec"]["clusterIP"] == "None"
    assert group["spec"]["serviceName"] == service["metadata"]["name"] == "fraud-gnnserve"
    for selector, labelled in (
        (service["spec"]["selector"], group["spec"]["template"]),
        (
            objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
            group["spec"]["template"],
        ),
        (monitor["spec"]["selector"]["matchLabels"], service),
    ):
        assert selector.items() <= labelled["metadata"]["labels"].items()
    assert service["metadata"]["labels"][monitor["spec"]["jobLabel"]] == "gnnserve"
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    claims = [each["metadata"] for each in group["spec"]["volumeClaimTemplates"]]
    volumes = sorted(each["name"] for each in pod["volumes"] + claims)
    assert volumes == sorted(each["name"] for each in container["volumeMounts"])
    probe = container["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] == 90 * 60


def test_a_gpu_and_a_state_folder_come_only_when_asked_for(render):
    (_, plain), (_, full) = pod_of(render({})), pod_of(render(EVERYTHING))
    assert (plain["image"], plain["resources"]) == (f"gnnserve:{gnnserve.__version__}-cpu", {})
    assert [each["name"] for each in plain["env"]] == ["GNNSERVE_MAX_CONNECTION_SECONDS"]
    assert full["image"] == f"gnnserve:{gnnserve.__version__}-cuda"
    assert full["resources"] == {"limits": {"memory": "8Gi", "nvidia.com/gpu": 1}}
    assert {"name": "GNNSERVE_DEVICE", "value": "cuda"} in full["env"]


def test_variables_and_a_runtime_class_reach_the_pod(render):
    pod, container = pod_of(render(EVERYTHING))
    assert container["env"][-1] == EVERYTHING["env"][0]
    assert pod["runtimeClassName"] == "nvidia"
    assert "runtimeClassName" not in pod_of(render({}))[0]


def test_a_pod_serves_through_the_pause_and_then_still_has_its_time_to_drain(render):
    pod, container = pod_of(render({"settings": {"shutdown-grace-seconds": 5}}))
    assert container["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "70"]
    assert pod["terminationGracePeriodSeconds"] == 70 + 5 + 10

    pod, container = pod_of(render({"minReadySeconds": 0}))
    assert "lifecycle" not in container
    assert pod["terminationGracePeriodSeconds"] == 20 + 10


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"settings": {"database": "postgresql://me:secret@db/log"}}, "takes secrets by name"),
        ({"settings": {"state-dir": "/state"}}, "is set by the chart"),
        ({"tls": {"mutual": True}}, "needs tls.secret"),
        ({"replicaCount": 3}, "replicaCount"),
    ],
)
def test_a_wrong_value_is_refused(helm, values, message):
    assert message in helm("template", CHART, values=values).stderr


@pytest.mark.slow
def test_a_server_runs_as_its_pod_would(render, sage_bundle, database, tmp_path):
    authority, pod, container = trustme.CA(), *pod_of(render(REPLICATED))
    (tls := tmp_path / "tls").mkdir()
    own = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tls / "ca.crt")
    own.cert_chain_pems[0].write_to_path(tls / "tls.crt")
    own.private_key_pem.write_to_path(tls / "tls.key")
    (tmp_path / "bundle").mkdir()
    (tmp_path / "bundle/model.bundle").symlink_to(sage_bundle)
    secrets = {("log", "url"): database, ("tokens", "read"): "r", ("tokens", "write"): "w"}
    [tokens] = (each["secret"] for each in pod["volumes"] if each["name"] == "tokens")
    (tmp_path / "tokens").mkdir()
    for item in tokens["items"]:
        (tmp_path / "tokens" / item["path"]).write_text(secrets[tokens["secretName"], item["key"]])
    mounts = tuple(each["mountPath"] + "/" for each in container["volumeMounts"])

    def mounted(text):
        return f"{tmp_path}{text}" if text.startswith(mounts) else text

    def value_of(variable):
        if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
            return secrets[reference["name"], reference["key"]]
        return mounted(variable["value"])

    env = {each["name"]: value_of(each) for each in container["env"]}
    identity = Tls(ca=tls / "ca.crt", cert=tls / "tls.crt", key=tls / "tls.key")
    with Command(*map(mounted, container["args"]), env=env) as served:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            path = container[probe]["httpGet"]["path"]
            assert fetch(f"http://{served.metrics_address}{path}") == "SERVING\n"
        with Client(served.address, tls=identity, token="w") as writer:
            assert writer.update(new_node(500)) == 1
            assert writer.snapshot().startswith(f"{tmp_path}/state/")
        with Client(served.address, tls=identity) as stranger, pytest.raises(AuthError):
            stranger.predict([0])
