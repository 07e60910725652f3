"""The shipped Prometheus configuration, alerts and dashboard, against a real Prometheus."""

import contextlib
import json
import math
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import pytest

from tests.servers import GNNSERVE, Served, fetch
from tests.waiting import free_ports, run, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            yield
        finally:
            process.kill()


def test_each_alert_fires_when_it_should(program):
    tested = run(program("promtool"), "test", "rules", Path(__file__).with_name("alerts.test.yml"))
    assert tested.returncode == 0, tested.stdout + tested.stderr


@pytest.mark.slow
def test_prometheus_scrapes_a_loaded_server_and_every_panel_has_data(program, sage, tmp_path):
    dashboard = json.loads((DEPLOY / "grafana/dashboards/gnnserve.json").read_text())
    queries = [
        target["expr"].replace("$__rate_interval", "20s").replace("$instance", ".+")
        for panel in dashboard["panels"]
        for target in panel["targets"]
    ]
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def api(path, **arguments):
        return json.loads(
            fetch(f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(arguments)}")
        )["data"]

    def values(query):
        with contextlib.suppress(OSError):  # it may not be listening yet
            return [float(series["value"][1]) for series in api("query", query=query)["result"]]

    config = shutil.copytree(DEPLOY / "prometheus", tmp_path / "etc") / "prometheus.yml"
    prometheus = [program("prometheus"), f"--config.file={config}", "--log.level=warn"]
    prometheus += [f"--storage.tsdb.path={tmp_path}", f"--web.listen-address={address}"]
    with Served(*sage[:2], plan="subgraph", answer_cache=False, links="dot") as served:
        # Only the host differs from what compose would run.
        config.write_text(config.read_text().replace("gnnserve:9551", served.metrics_address))
        load = [*GNNSERVE, "bench", served.address, "--rate=50", "--seconds=150"]
        with running(*prometheus), running(*load):
            wait_until(lambda: values("rate(gnnserve_nodes_total[20s]) > 0"))
            served.client.score_links([(1, 2)])
            wait_until(lambda: values("rate(gnnserve_links_total[20s]) > 0"))
            empty = [q for q in queries if not any(map(math.isfinite, values(q)))]
            [rules] = api("rules")["groups"]
        exposed = fetch(f"http://{served.metrics_address}/metrics")
    assert queries
    assert not empty
    assert len(rules["rules"]) == 9
    checked = run(program("promtool"), "check", "metrics", input=exposed)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
