"""The examples in the README and the docs run as they are written, and every link has a target.

Each page that has Python examples has a `follow_` function here. That function sets up what the
page's text takes for granted, such as a trained model or a running server, and runs the examples.
"""

import inspect
import itertools
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import trustme
from torch_geometric.nn import GAE, GCN, GCNConv, SAGEConv, SignedGCN, to_hetero

import gnnserve
from gnnserve_client import Change, Client, Links, Nodes
from tests import typed
from tests.graphs import FEATURES, directed_graph
from tests.http.calling import call
from tests.servers import GNNSERVE, TRITON_PYTHON, Command, Served, ServedBundle
from tests.waiting import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
NAMES = ["ann", "bo", *(f"user-{row}" for row in range(2, 400))]

# The pages show the default addresses. The tests replace them with those of their own servers.
ADDRESS = "127.0.0.1:50051"
METRICS_ADDRESS = "127.0.0.1:9551"


class Net(torch.nn.Module):
    def __init__(self, hidden=16):
        super().__init__()
        self.conv = GCNConv(FEATURES, hidden)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


class Clocked(Net):
    def forward(self, x, edge_index, now):
        return self.conv(x, edge_index) * torch.cos(now).float()


class Aged(Net):
    def forward(self, x, edge_index, age):
        return self.conv(x * age[:, None], edge_index)


class TwoHeads(Net):
    def forward(self, x, edge_index):
        embedding = self.conv(x, edge_index)
        return embedding, embedding[:, :3]


class Classifier(Net):
    def forward(self, x, edge_index, edge_attr):
        return self.conv(x, edge_index)[edge_index[0], :2] * edge_attr


def by_relation(z_src, z_dst, edge_type):
    return (z_src * z_dst).sum(dim=1) * edge_type


class GNN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv((-1, -1), 4)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


def autoencoder():
    return GAE(GCN(FEATURES, 4, 2))


def plain_bundle(**options):
    return gnnserve.pack("model.bundle", model=Net(), data=directed_graph(), build=Net, **options)


def fenced_blocks(page):
    """Return the language and the text of each fenced block on a page, in order."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)


def blocks_of(page, language="python"):
    return [text for found, text in fenced_blocks(page) if found == language]


def assert_shows(output, shown_lines):
    """Check that a command printed the lines that a page shows, in the same order.

    In a shown line, `...` stands for any text. The width of a run of spaces does not matter.
    """
    printed_lines = (" ".join(line.split()) for line in output.splitlines())
    for shown in shown_lines:
        parts = " ".join(shown.split()).split("...")
        pattern = ".*".join(map(re.escape, parts))
        assert any(re.fullmatch(pattern, line) for line in printed_lines), (shown, output)


def log_with_default_addresses(server):
    """Return a server's log as it would read if the server had the default ports."""
    log = server.output.replace(server.address, ADDRESS)
    return log.replace(server.metrics_address, METRICS_ADDRESS)


class Reader(ExitStack):
    """A `Reader` runs a page's Python examples in order, and stops its servers when it exits.

    Attributes:
        blocks: The examples that have not been run yet.
        names: The globals that the next example starts with.
        served: The server that was started last.
    """

    def __init__(self, page):
        super().__init__()
        self.blocks = blocks_of(page)
        self.names = {"gnnserve": gnnserve}
        self.served = None
        self._script_numbers = itertools.count()
        self._real_addresses = {}

    def serve(self, bundle, port=50051, **flags):
        """Start a server that later examples reach as `client`, or at the port that they name."""
        self.served = self.enter_context(ServedBundle(Path(bundle), **flags))
        self._real_addresses[f"127.0.0.1:{port}"] = self.served.address
        self.names["client"] = self.served.client

    def next_script(self):
        """Write the next example to a file, with the servers' real addresses. Return its path."""
        text = self.blocks.pop(0)
        for written, real in self._real_addresses.items():
            text = text.replace(written, real)
        script = Path(f"example_{next(self._script_numbers)}.py")
        script.write_text(text)
        return script

    def run(self, **given):
        """Run the next example, with `given` added to its globals."""
        self.names = runpy.run_path(str(self.next_script()), self.names | given)

    def run_around_serving(self, bundle, **given):
        """Run an example that packs a bundle, and serve that bundle before the last line runs."""
        *packing_lines, calling_line = self.blocks[0].splitlines(keepends=True)
        self.blocks[:1] = ["".join(packing_lines), calling_line]
        self.run(**given)
        self.serve(bundle)
        self.run()


class Terminal(ExitStack):
    """A `Terminal` runs the tutorial's commands as real processes, with one server at a time."""

    def __init__(self):
        super().__init__()
        self._scripts = {}
        self._variables = {}
        self._server = None

    def save(self, block):
        """Add a Python block to the script that the comment on its first line names."""
        name = re.match(r"# (\w+\.py)", block)[1]
        self._scripts[name] = self._scripts.get(name, "") + block

    def type(self, block):
        """Run the command of a console block, and check the output that the block shows."""
        command, *shown_lines = block.splitlines()
        match shlex.split(self._with_real_address(command)):
            case ["$", "gnnserve", "serve", *arguments]:
                output = self._serve(*arguments)
            case ["$", "gnnserve", "bench", *arguments]:
                output = self._output_of(*GNNSERVE, "bench", *arguments, "--seconds", "0.2")
            case ["$", "gnnserve", *arguments]:
                output = self._output_of(*GNNSERVE, *arguments)
            case ["$", "python", name]:
                Path(name).write_text(self._with_real_address(self._scripts[name]))
                output = self._output_of(sys.executable, name)
            case _:
                pytest.fail(f"this test cannot run {command!r}")
        assert_shows(output, shown_lines)

    def stand_in_for_compose(self, block):
        """Start a server that has the container's bundle, write token and empty state folder.

        This does not run Docker. The tests in `tests/stack` run the compose files themselves.
        """
        bundle = re.search(r"BUNDLE=(\S+)", block)[1]
        token_variable = re.search(r"export (\w+)=", block)[1]
        self._variables[token_variable] = "a-token"
        self._serve(bundle, "--state-dir", "volume")

    def _serve(self, *arguments):
        """Stop the running server with Ctrl-C, start a new one, and return the new one's log."""
        if self._server:
            self._server.process.send_signal(signal.SIGINT)
            assert self._server.exit_code() == 0
        server = Command("serve", *arguments, "--device", "cpu", env=self._variables)
        self._server = self.enter_context(server)
        return log_with_default_addresses(server)

    def _output_of(self, *command):
        variables = os.environ | self._variables
        if self._server:
            variables["GNNSERVE_ADDRESS"] = self._server.address
        finished = run(*command, env=variables)
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return finished.stdout

    def _with_real_address(self, text):
        if not self._server:
            assert ADDRESS not in text, "the page calls a server before it starts one"
            return text
        return text.replace(ADDRESS, self._server.address)


def follow_readme(reader):
    """Pack after the training in karate.py, then serve and call, and check the output shown."""
    [console_block] = blocks_of(ROOT / "README.md", "console")
    pack, calling = reader.blocks
    training = (ROOT / "examples/karate.py").read_text().partition("# 2. Pack")[0]
    Path("train.py").write_text(training + pack)
    runpy.run_path("train.py")
    command, *shown_lines = console_block.splitlines()
    _prompt, _program, *arguments = command.split()
    with Command(*arguments, "--device", "cpu") as server:
        assert_shows(log_with_default_addresses(server), shown_lines)
        printed = []
        exec(calling.replace(ADDRESS, server.address), {"print": printed.append})
    assert list(map(str, printed)) == re.findall(r"\)  # (.*)", calling)
    reader.blocks.clear()


def follow_tutorial(reader):
    """Save each script and type each command, in the order of the page."""
    with Terminal() as terminal:
        for language, block in fenced_blocks(TUTORIAL):
            if language == "python":
                terminal.save(reader.blocks.pop(0))
            elif language == "console":
                terminal.type(block)
            elif "docker compose up" in block:
                terminal.stand_in_for_compose(block)
            else:
                assert block == "docker compose down\n"


def follow_calling(reader):
    if not TRITON_PYTHON.exists():
        pytest.skip("needs tritonclient: use `make test-all`")
    reader.serve(plain_bundle())
    reader.run()
    printed = run(TRITON_PYTHON, reader.next_script()).stdout
    assert printed == f"{reader.served.predict([7, 3])}\n"


def follow_changing(reader):
    data = directed_graph()
    reader.serve(plain_bundle(ids=NAMES), state_dir="first")
    reader.run(x=data.x[:1])
    reader.run(model=Net(), data=data, raw=data.x.abs(), Net=Net)
    reader.serve("model.bundle", state_dir="second")
    before = reader.served.client.describe().model_version
    reader.run(train=lambda *_: Net(), labels_for=len)
    assert reader.served.client.describe().model_version != before


def follow_explaining(reader):
    reader.serve(plain_bundle(ids=NAMES))
    printed = []
    reader.run(print=printed.append)
    assert len(printed) == 10
    reader.run()
    assert reader.names["edges"].total > 20


def follow_http(reader):
    """Run the shell's example and the what-if on the README's bundle, and then Triton's client."""
    if not TRITON_PYTHON.exists() or not shutil.which("curl"):
        pytest.skip("needs curl, and tritonclient: use `make test-all`")
    page = ROOT / "docs/http.md"
    runpy.run_path(str(ROOT / "examples/karate.py"), run_name="__main__")
    reader.serve("karate.bundle", http_port=0)
    _, command, shown = blocks_of(page, "console")[0].splitlines()
    _, *curl = shlex.split(command.replace("127.0.0.1:8080", reader.served.http_address))
    assert_shows(run(*curl, "--noproxy", "*").stdout, [shown])
    assert call(reader.served, "predict", **json.loads(blocks_of(page, "json")[0]))["labels"]

    reader.serve(plain_bundle(), http_port=0)
    reader.blocks[0] = reader.blocks[0].replace("127.0.0.1:8080", reader.served.http_address)
    printed = run(TRITON_PYTHON, reader.next_script()).stdout
    assert printed == f"{reader.served.predict([7, 3])}\n"


def follow_files(reader):
    Path("airports.csv").write_text("iata,latitude\nBOS,42.4\nSFO,37.6\n")
    Path("flights.csv").write_text("origin,destination,count\nBOS,SFO,9\n")
    reader.run()
    assert reader.names["data"].edge_weight.tolist() == [9]


def follow_models(reader):
    shutil.copytree(plain_bundle(ids=NAMES), "candidate.bundle")
    reader.serve("model.bundle", models={"candidate": "candidate.bundle"}, state_dir="state")
    client = reader.served.client
    reader.run(ages_for=lambda ids: torch.rand(len(ids)), train=lambda _: Aged(), Net=Aged)
    client.update(Change().add_nodes(["new"], [[0] * FEATURES]))
    old_model = client.describe().model_version
    reader.run()
    way_back = client.snapshot()
    reader.run()
    assert reader.names["comparison"].labels_changed
    reader.run()
    assert client.compare("default", "candidate").max_difference == 0
    assert client.get_nodes(["new"]).attributes["age"] == [30]
    shutil.copytree(way_back, "model.bundle", dirs_exist_ok=True)
    assert client.reload() == old_model


def follow_packing(reader):
    data = directed_graph()
    reader.run(model=Net(), data=data, Net=Net)
    data.sign = torch.arange(data.num_edges) % 3 - 1
    args = {"in_channels": FEATURES, "hidden_channels": 4, "num_layers": 2}
    reader.run(model=SignedGCN(**args), SignedGCN=SignedGCN, args=args)
    reader.run_around_serving("music.bundle", model=TwoHeads(), TwoHeads=TwoHeads)


def follow_replicas(reader, database):
    bundle = plain_bundle(ids=NAMES)
    for port in (50051, 50052):
        reader.serve(bundle, port, database=database)
    reader.run(Client=Client, change=Change().add_nodes(["new"], [[0] * FEATURES]))


def follow_security(reader):
    """Write the files that the example's clients read. Making a client connects to nothing."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path("client.pem")
    shutil.copy("client.pem", "client.key")
    reader.run()


def follow_streams(reader):
    class AlertedError(Exception):
        pass

    def notify(node, is_above):
        raise AlertedError(is_above)

    model = Net()
    torch.nn.init.ones_(model.conv.bias)
    bundle = gnnserve.pack("model.bundle", model=model, data=directed_graph(), build=Net)
    standby = reader.enter_context(ServedBundle(bundle, state_dir="standby")).client
    reader.serve(bundle, state_dir="primary")
    reader.run(change=Change().add_edges([1], [2]))
    with pytest.raises(AlertedError, match="True"):
        reader.run(notify=notify)
    reader.run(standby=standby)
    assert standby.offsets() == {"primary": 1}
    reader.run()
    assert reader.names["paths"] == [str(Path(bundle).resolve())]


def follow_time(reader):
    data = directed_graph()
    times = [1.8e9 + edge for edge in range(data.num_edges)]
    keys = [f"pay-{edge}" for edge in range(data.num_edges)]
    given = {"unix_seconds": times, "keys": keys, "Net": Clocked}
    reader.run(torch=torch, model=Clocked(), data=data, **given)
    reader.serve("model.bundle", state_dir="state")
    reader.run(Change=Change, now=times[-5] + 30 * 86400)
    [edges] = reader.served.client.describe().edge_types.values()
    assert edges.num_edges == 5


def follow_types_and_links(reader):
    data = typed.shop_graph()
    data.rename("item", "book")
    titles = [f"poetry-{row}" for row in range(170)]
    model = to_hetero(GNN(), data.metadata())
    model(data.x_dict, data.edge_index_dict)  # This run initialises the lazy layers.

    # `pack` captures the source of `GNN`, so the example's own script must define that class.
    imports = "import torch\nfrom torch_geometric.nn import SAGEConv, to_hetero\n"
    reader.blocks[0] = imports + inspect.getsource(GNN) + reader.blocks[0]
    reader.run_around_serving("shop.bundle", model=model, data=data, titles=titles)
    reader.run_around_serving(
        "links.bundle", gae=autoencoder(), data=directed_graph(), build=autoencoder
    )

    relational = reader.enter_context(Served(Net(), directed_graph(), links=by_relation))
    reader.run(client=relational.client)

    served = reader.enter_context(Served(model, data, ids={"book": titles}, links="dot"))
    reader.run(client=served.client)

    payments = directed_graph()
    payments.edge_attr = torch.rand(payments.num_edges, 2)
    keys = [f"pay-{edge}" for edge in range(payments.num_edges)]
    given = {"model": Classifier(), "Classifier": Classifier, "data": payments, "keys": keys}
    reader.run_around_serving("payments.bundle", **given)
    reader.run(Change=Change, details=[1, 2])
    reader.run(client=served.client, Nodes=Nodes, Links=Links)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "page",
    sorted((page for page in PAGES if blocks_of(page)), key=lambda page: page.name.lower()),
    ids=lambda page: page.name,
)
def test_the_examples_run(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow = globals()["follow_" + page.stem.lower().replace("-", "_")]
    with Reader(page) as reader:
        if follow is follow_replicas:
            follow(reader, request.getfixturevalue("database"))
        else:
            follow(reader)
    assert not reader.blocks


def test_the_tutorial_names_panels_that_the_dashboard_has():
    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/gnnserve.json").read_text())
    titles = {panel["title"] for panel in dashboard["panels"]}
    table = re.search(r"^\| Panel \|.*?\n\n", TUTORIAL.read_text(), re.S | re.M)[0]
    _header, _rule, *named = re.findall(r"^\| (.*?) \|", table, re.M)
    assert named
    assert set(named) <= titles


def anchors_of(page):
    """Return the anchor that GitHub gives each of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                assert anchor in anchors_of(target), (page, path, anchor)
