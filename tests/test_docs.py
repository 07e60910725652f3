"""Every Python example in the README and the docs runs as it is written."""

import inspect
import itertools
import re
import runpy
import shutil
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
from tests.servers import TRITON_PYTHON, Command, Served, ServedBundle, run

ROOT = Path(__file__).parents[1]
NAMES = ["ann", "bo", *(f"user-{row}" for row in range(2, 400))]


class Net(torch.nn.Module):
    def __init__(self, hidden=16):
        super().__init__()
        self.conv = GCNConv(FEATURES, hidden)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


class GNN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv((-1, -1), 4)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


def autoencoder():
    return GAE(GCN(FEATURES, 4, 2))


def blocks_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


class Reader(ExitStack):
    """Runs a page's examples in order, each with the names that its text takes for granted."""

    def __init__(self, page):
        super().__init__()
        self.blocks, self._serial = blocks_of(page), itertools.count()
        self._addresses, self.names = {}, {"gnnserve": gnnserve}

    def serve(self, bundle, port=50051, **flags):
        self.served = self.enter_context(ServedBundle(Path(bundle), **flags))
        self._addresses[f"127.0.0.1:{port}"] = self.served.address
        self.names["client"] = self.served.client

    def next_script(self, lines=slice(None)):
        text = self.blocks.pop(0)
        if rest := text.splitlines(True)[lines.stop :] if lines.stop else None:
            self.blocks.insert(0, "".join(rest))
        text = "".join(text.splitlines(True)[lines])
        for written, real in self._addresses.items():
            text = text.replace(written, real)
        (script := Path(f"example_{next(self._serial)}.py")).write_text(text)
        return script

    def run(self, **given):
        self.names = runpy.run_path(str(self.next_script()), self.names | given)

    def run_around_serving(self, bundle, **given):
        """Of an example whose last line calls the bundle that the others pack."""
        self.names = runpy.run_path(str(self.next_script(slice(-1))), self.names | given)
        self.serve(bundle)
        self.run()


def plain_bundle(**options):
    return gnnserve.pack("model.bundle", model=Net(), data=directed_graph(), build=Net, **options)


def readme(reader):
    """As one script after the training in karate.py, with the output that it shows."""
    [shown], (pack, call) = blocks_of("README.md", "console"), reader.blocks
    training = (ROOT / "examples/karate.py").read_text().partition("# 2. Pack")[0]
    Path("train.py").write_text(training + pack)
    runpy.run_path("train.py")
    command, *lines = shown.splitlines()
    with Command(*command.split()[2:], "--device", "cpu") as served:
        real = served.output.replace(served.address, "127.0.0.1:50051")
        for line in lines:
            assert line.strip(". ") in real.replace(served.metrics_address, "127.0.0.1:9551")
        printed = []
        exec(call.replace("127.0.0.1:50051", served.address), {"print": printed.append})
    assert list(map(str, printed)) == re.findall(r"\)  # (.*)", call)
    reader.blocks.clear()


def calling(reader):
    if not TRITON_PYTHON.exists():
        pytest.skip("needs tritonclient: use `make test-all`")
    reader.serve(plain_bundle())
    reader.run()
    assert run(TRITON_PYTHON, reader.next_script()).stdout == f"{reader.served.predict([7, 3])}\n"


def changing(reader):
    data = directed_graph()
    reader.serve(plain_bundle(ids=NAMES), state_dir="first")
    reader.run(x=data.x[:1])
    reader.run(model=Net(), data=data, raw=data.x.abs(), Net=Net)
    reader.serve("model.bundle", state_dir="second")
    before = reader.served.client.describe().model_version
    reader.run(train=lambda *_: Net(), labels_for=len)
    assert reader.served.client.describe().model_version != before


def files(reader):
    Path("airports.csv").write_text("iata,latitude\nBOS,42.4\nSFO,37.6\n")
    Path("flights.csv").write_text("origin,destination,count\nBOS,SFO,9\n")
    reader.run()
    assert reader.names["data"].edge_weight.tolist() == [9]


def packing(reader):
    reader.run(model=Net(), data=(data := directed_graph()), Net=Net)
    data.sign = torch.arange(data.num_edges) % 3 - 1
    args = {"in_channels": FEATURES, "hidden_channels": 4, "num_layers": 2}
    reader.run(model=SignedGCN(**args), SignedGCN=SignedGCN, args=args)


def replicas(reader, database):
    bundle = plain_bundle(ids=NAMES)
    for port in (50051, 50052):
        reader.serve(bundle, port, database=database)
    reader.run(Client=Client, change=Change().add_nodes(["new"], [[0] * FEATURES]))


def security(reader):
    """Making a client reads its files, and connects to nothing."""
    (authority := trustme.CA()).cert_pem.write_to_path("ca.pem")
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path("client.pem")
    shutil.copy("client.pem", "client.key")
    reader.run()


def types_and_links(reader):
    data = typed.shop_graph()
    data.rename("item", "book")
    model, titles = to_hetero(GNN(), data.metadata()), [f"poetry-{row}" for row in range(170)]
    model(data.x_dict, data.edge_index_dict)
    imports = "import torch\nfrom torch_geometric.nn import SAGEConv, to_hetero\n"
    reader.blocks[0] = imports + inspect.getsource(GNN) + reader.blocks[0]
    reader.run_around_serving("shop.bundle", model=model, data=data, titles=titles)
    reader.run_around_serving(
        "links.bundle", gae=autoencoder(), data=directed_graph(), build=autoencoder
    )
    options = {"model": model, "data": data, "ids": {"book": titles}, "links": "dot"}
    served = reader.enter_context(Served(**options))
    reader.run(client=served.client)
    reader.run(Nodes=Nodes, Links=Links)


PAGES = [each for each in ["README.md", *ROOT.glob("docs/*.md")] if blocks_of(each)]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("page", sorted(map(Path, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow = globals()[page.stem.lower().replace("-", "_")]
    with Reader(page) as reader:
        follow(reader, *[request.getfixturevalue("database")] if follow is replicas else [])
    assert not reader.blocks


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            assert (target := page.parent / path if path else page).exists(), (page, path)
            assert not anchor or anchor in anchors(target), (page, path, anchor)
