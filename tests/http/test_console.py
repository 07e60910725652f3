"""The console's main paths, in headless Chromium."""

import os
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from gnnserve_client import Change
from tests import typed
from tests.graphs import directed_graph
from tests.servers import Served, ServedBundle
from tests.several.models import outputs_of, pack_candidate, pack_sage
from tests.streams.summing import Summing, payments
from tests.waiting import PATIENCE_SECONDS

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=\"document.title='run'\">"
IDS = [MARKUP, "bo & #co", "cy", "di", "ed"]
expect.set_options(timeout=1000 * PATIENCE_SECONDS / 4)


@pytest.fixture
def page(program):
    """A page on which no script may fail, and nothing may be loaded from another address."""
    with sync_playwright() as playwright:
        flags = ["--no-proxy-server", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=flags)
        page, faults = browser.new_page(), []
        page.on("pageerror", faults.append)
        page.on("request", lambda it: it.url.startswith("http://127.0.0.1:") or faults.append(it))
        yield page
        browser.close()
    assert not faults


@contextmanager
def paying(**options):
    """Serve `payments`. A node's outputs are its own first feature, and what it was paid."""
    names = {"classes": ["<b>own</b>", "paid"], "feature_names": ["<i>risk</i>", "age"]}
    keys = ["w", "x", "<u>y</u>", "z"]
    with Served(
        Summing(), payments(), ids=IDS, edge_keys=keys, http_port=0, **names, **options
    ) as served:
        yield served, f"http://{served.http_address}/"


def region(page, name):
    return page.get_by_role("region", name=name)


def output_of(page, name):
    """Return the cell of the answer that has a class's raw output."""
    return region(page, "Answer").get_by_role("row").filter(has_text=name).locator("td").nth(3)


def search(page, id):
    page.get_by_label("Node id").fill(id)
    page.keyboard.press("Enter")


def test_the_overview_follows_the_server(page, tmp_path):
    with paying(state_dir=tmp_path) as (served, url):
        page.goto(url)
        expect(region(page, "Model")).to_contain_text("layered")
        expect(region(page, "Model")).to_contain_text(served.client.describe().plan_reason[1:])
        expect(region(page, "Latency")).to_contain_text("No calls yet")
        served.client.update(Change().add_nodes(["new"], [[0, 0]]))
        served.predict(["cy"])
        expect(region(page, "Graph")).to_contain_text("version 1")
        expect(region(page, "Graph").get_by_role("row").nth(1)).to_contain_text("6")
        expect(region(page, "Latency")).to_contain_text(re.compile(r"p50 \d.*p99 \d"))
        expect(region(page, "time by stage")).to_contain_text("commit")
        expect(region(page, "Stale nodes").locator("path.line")).to_have_count(1)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


def test_a_node_is_explained_and_what_ifs_move_its_answer(page, tmp_path):
    with paying(state_dir=tmp_path) as (served, url):
        page.goto(url)
        search(page, IDS[1])
        expect(output_of(page, "paid")).to_have_text("7")
        strongest = region(page, "Edges that matter").get_by_role("row").nth(1)
        expect(strongest).to_contain_text(re.compile(r"key <u>y</u>.*amount 4.*3.4$"))
        expect(page.locator(".edge.raises")).to_have_count(3)

        strongest.get_by_role("switch").focus()
        page.keyboard.press("Space")
        expect(output_of(page, "paid")).to_have_text("3")
        expect(page.locator(".edge.off")).to_have_count(1)
        page.get_by_label("<i>risk</i>").fill("9.5")
        page.keyboard.press("Enter")
        expect(output_of(page, "own")).to_have_text("9.500")
        expect(page.locator(".label")).to_have_text("<b>own</b> was paid")

        page.get_by_role("button", name="Reset").click()
        expect(output_of(page, "paid")).to_have_text("7")
        expect(strongest.get_by_role("switch")).to_be_checked()
        assert served.client.describe().graph_version == 0


def test_a_model_is_chosen_and_compared(page, tmp_path):
    data = directed_graph(120, 300)
    old = outputs_of(pack_sage(tmp_path / "old", data), data)
    new = outputs_of(pack_candidate(tmp_path / "new", data), data)
    moved_most = abs(old - new).max(axis=1).argmax()
    with ServedBundle(tmp_path / "old", models={"v2": tmp_path / "new"}, http_port=0) as served:
        page.goto(f"http://{served.http_address}/")
        comparing = region(page, "Compare")
        comparing.get_by_role("button").click()
        changed = (old.argmax(axis=1) != new.argmax(axis=1)).sum()
        expect(comparing).to_contain_text(f"Labels changed{changed} (")
        comparing.get_by_role("link").first.click()
        expect(page.get_by_role("heading", level=1)).to_have_text(f"node {moved_most}")
        expect(region(page, "Answer")).to_contain_text(f"{old[moved_most].max():.4g}")
        page.get_by_label("Model", exact=True).select_option("v2")
        expect(region(page, "Answer")).to_contain_text(f"{new[moved_most].max():.4g}")


def test_markup_in_ids_and_names_shows_as_text(page):
    with paying() as (_, url):
        page.goto(url)
        page.get_by_role("link", name=IDS[1]).click()
        region(page, "Neighbourhood").locator("a.node").and_(page.get_by_label(MARKUP)).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(f"node {MARKUP}")
        expect(region(page, "Feature values that matter")).to_contain_text("differs from its mean")
        expect(page.locator("main img, main u, main td i, main td b, .label b")).to_have_count(0)
        search(page, f"no {MARKUP}")
        expect(page.get_by_role("alert")).to_contain_text(f"no node with the id “no {MARKUP}”")
        assert page.title() != "run"
        page.go_back()
        expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP)


def test_it_asks_for_each_token_when_it_is_needed(page):
    def enter(token):
        page.get_by_role("dialog").get_by_label("Token").fill(token)
        page.keyboard.press("Enter")

    with paying(read_token="reader", write_token="writer") as (_, url):
        page.goto(f"{url}#id=cy")
        expect(page.get_by_role("dialog")).to_contain_text("needs a token")
        enter("wrong")
        expect(page.get_by_role("dialog")).to_contain_text("refused that token")
        enter("reader")
        expect(output_of(page, "paid")).to_have_text("8")
        region(page, "The graph is hidden").get_by_role("button").click()
        enter("writer")
        expect(region(page, "Edges that matter")).to_contain_text("key z")


def test_types_and_large_ids_in_a_narrow_window(page):
    case = typed.TYPED["hetero-conv-one-type"]
    model, data, reference = case.make()
    ids = {"item": 2**60 + torch.arange(data["item"].num_nodes)}
    with Served(model, data, ids=ids, http_port=0) as served:
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(f"http://{served.http_address}/")
        expect(page.get_by_label("Node type")).to_have_value("item")
        search(page, str(2**60 + 1))
        expect(region(page, "Answer")).to_contain_text(f"{reference['item'][1].max():.4g}")
        edges = region(page, "Edges that matter")
        expect(edges).to_contain_text(str(2**60 + 1))
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

        without = edges.get_by_role("row").nth(1).locator("td").nth(3).inner_text()
        edges.get_by_role("switch").first.click()
        expect(region(page, "Answer")).to_contain_text(without)
        page.get_by_label("Node type").select_option("user")
        search(page, "3")
        expect(region(page, "Answer")).to_contain_text("gives no output for this type")
        expect(page.locator("a.node").first).to_be_visible()
        search(page, "three")
        expect(page.get_by_role("alert")).to_contain_text("whole numbers")


def test_a_page_from_another_site_changes_nothing(page, tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=os.fspath(tmp_path))
    with (
        paying(state_dir=tmp_path / "state") as (served, url),
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as other_site,
    ):
        threading.Thread(target=other_site.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{other_site.server_port}/")
        finally:
            other_site.shutdown()
        update = """async (url) => {
            const body = '{"change": {"steps": [{"remove_nodes": {"ids": ["ed"]}}]}}';
            await fetch(url, { method: "POST", mode: "no-cors", body });
            const headers = { "Content-Type": "application/json" };
            return fetch(url, { method: "POST", headers, body }).then((it) => it.ok, () => false);
        }"""
        assert not page.evaluate(update, f"{url}v1/update")
        assert served.client.describe().graph_version == 0
        page.goto(url)
        assert page.evaluate(update, f"{url}v1/update")
