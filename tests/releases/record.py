"""Records what this version stores and offers, for later ones to be tested against."""

import json
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv
from torch_geometric.transforms import ToUndirected

import gnnserve
from gnnserve_client import Change
from tests.live.logs import compacted
from tests.live.mirror import KINDS, Mirror
from tests.postgres import Postgres, find_programs
from tests.releases.surface import surface
from tests.servers import ServedBundle
from tests.waiting import run

IDS = {"user": [f"user-{row}" for row in range(9)], "item": list(range(10, 90, 10))}


class Shop(torch.nn.Module):
    def __init__(self, metadata):
        super().__init__()
        self.first = HeteroConv({each: SAGEConv(2, 2) for each in metadata[1]})
        self.second = HeteroConv({each: SAGEConv(2, 2) for each in metadata[1]})

    def forward(self, x_dict, edge_index_dict):
        hidden = {name: x.tanh() for name, x in self.first(x_dict, edge_index_dict).items()}
        return self.second(hidden, edge_index_dict)


def as_sent(x):
    return x.clone()


def answers(model, mirror):
    """Plain PyG's, as pairs of an id and its outputs."""
    data = mirror.data()
    outputs = model(data.x_dict, data.edge_index_dict)
    return {k: list(zip(mirror.nodes[k], z.tolist(), strict=True)) for k, z in outputs.items()}


def change(served, data):
    """Six changes, of which a checkpoint holds the first four."""
    mirror, rng = Mirror(data, IDS), np.random.default_rng(1)
    for version in range(1, 7):
        served.client.update(mirror.random_change(rng, KINDS if version % 3 == 0 else KINDS[:2]))
        if version == 4:
            compacted(served)
    return mirror


class Aged(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv(2, 3)

    def forward(self, x, edge_index, age):
        z = self.conv(x * age[:, None], edge_index)
        return z, z[:, :2].tanh(), z[edge_index[0]] - z[edge_index[1]]


class Weighing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 1)

    def forward(self, z_src, z_dst, amount):
        return self.linear(z_src * z_dst)[:, 0] * amount


def record_two_models(folder):
    """Record what the other fixtures lack: keys, offsets, heads, a decoder and a new attribute."""
    data = Data(x=torch.randn(9, 2), edge_index=torch.randint(9, (2, 20)))
    keys, args = [f"pay-{edge}" for edge in range(20)], {"in_channels": 2, "out_channels": 2}
    options = {"data": data, "edge_keys": keys}
    gnnserve.pack(folder / "default", model=SAGEConv(**args), build=SAGEConv, args=args, **options)
    model, decoder, data.age = Aged(), Weighing(), torch.rand(9)
    options |= {"outputs": {"z": 0, "class": 1, "edge": 2}, "defaults": {"age": 0.5}}
    gnnserve.pack(folder / "v2", model=model, build=Aged, links=decoder, **options)

    change = Change().add_nodes([9], [[1, 2]]).add_edges([9], [0], keys=["new"])
    flags = {"models": {"v2": folder / "v2"}, "state_dir": folder / "state"}
    with ServedBundle(folder / "default", **flags) as served:
        served.client.update(change, source="queue", offset=5)
    x = torch.cat([data.x, torch.tensor([[1, 2]])])
    edge_index = torch.cat([data.edge_index, torch.tensor([[9], [0]])], dim=1)
    z, classes, of_edges = model(x, edge_index, torch.cat([data.age, torch.tensor([0.5])]))
    wanted = {"class": classes, "edge": of_edges[-1:], "link": decoder(z[9:], z[:1], 2)}
    (folder / "answers.json").write_text(json.dumps({k: v.tolist() for k, v in wanted.items()}))


def record(folder):
    torch.manual_seed(0)
    data = HeteroData({name: {"x": torch.randn(len(ids), 2)} for name, ids in IDS.items()})
    data["user", "buys", "item"].edge_index = torch.randint(8, (2, 20))
    model = Shop((data := ToUndirected()(data)).metadata())
    options = {"ids": IDS, "links": "dot", "classes": ["no", "yes"], "transform": as_sent}
    bundle = gnnserve.pack(folder / "bundle", model=model, data=data, build=Shop, **options)

    with ServedBundle(bundle, state_dir=folder / "state", compact_after=4) as served:
        mirror = change(served, data)
    with closing(Postgres(programs := find_programs())) as postgres:
        with ServedBundle(bundle, database=(url := postgres.create()), compact_after=4) as served:
            change(served, data)
        dump = run(programs / "pg_dump", "--inserts", "--no-owner", url).stdout
    lines = (line for line in dump.splitlines(True) if not line.startswith(("--", "\\", "\n")))
    (folder / "log.sql").write_text("".join(lines))

    wanted = {"packed": answers(model, Mirror(data, IDS)), "changed": answers(model, mirror)}
    (folder / "answers.json").write_text(json.dumps(wanted) + "\n")
    record_two_models(folder / "two-models")
    (folder / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(set(surface()))))
    run("buf", "build", "--exclude-source-info", "--output", folder / "proto.binpb", check=True)


if __name__ == "__main__":
    if (target := Path(__file__).with_name(gnnserve.__version__)).exists():
        raise SystemExit(f"error: {target} exists, and what has been released must stay as it is")
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
        shutil.copytree(scratch, target, ignore=shutil.ignore_patterns("lock"))
