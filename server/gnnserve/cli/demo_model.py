"""This module provides the demo's graphs, and the two-layer GCN that the demo trains on them."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GCN
from torch_geometric.transforms import NormalizeFeatures
from torch_geometric.utils import to_undirected

from gnnserve.errors import DataError, summary
from gnnserve.progress import phase

_PLANETOID = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}
_TOPICS = ["biology", "chemistry", "maths", "physics"]
_EPOCHS = 200


def load(name: str, root: Path | None) -> tuple[Data, list[str]]:
    """Return a graph and its class names. Raise DataError if the dataset cannot be loaded."""
    if name not in _PLANETOID:
        return _citations(), _TOPICS
    name = _PLANETOID[name]
    # PyG writes its processed files beside the raw files that it reads. It is given a temporary
    # copy of the raw files, so that the user's folder stays unchanged.
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if root:
                _copy_raw_files(root / name / "raw", Path(scratch, name, "raw"))
            dataset = Planetoid(scratch, name, transform=NormalizeFeatures())
        except DataError:
            raise
        except Exception as error:
            hint = "" if root else ". Without a network, give its folder as --data-root"
            raise DataError(f"cannot load {name}: {summary(error)}{hint}") from error
        return dataset[0], [f"class {number}" for number in range(dataset.num_classes)]


def _copy_raw_files(raw: Path, destination: Path) -> None:
    if not raw.is_dir():
        raise DataError(f"--data-root should hold {raw}, and does not")
    destination.mkdir(parents=True)
    for file in raw.iterdir():
        shutil.copyfile(file, destination / file.name)


def train(data: Data, num_classes: int) -> tuple[GCN, Tensor]:
    """Train a GCN, and return it with its outputs on the whole graph."""
    torch.manual_seed(0)
    model = GCN(data.num_features, 16, 2, num_classes, dropout=0.5, cached=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    with _one_thread(), phase("Training a GCN", _EPOCHS) as advance:
        for _ in range(_EPOCHS):
            optimizer.zero_grad()
            outputs = model(data.x, data.edge_index)
            cross_entropy(outputs[data.train_mask], data.y[data.train_mask]).backward()
            optimizer.step()
            advance(1)
    with torch.no_grad():
        return model, model.eval()(data.x, data.edge_index)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Limit torch to one thread during the block.

    torch's threads busy-wait for each other. On a busy machine they waste the CPU time that the
    awaited thread needs, so training with several threads can take minutes.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _citations(num_nodes: int = 3000, num_citations: int = 9000, num_features: int = 32) -> Data:
    """Generate a citation graph in which each paper's label is its topic.

    A paper's features are a noisy hint of its topic, and most of its citations go to papers on the
    same topic.
    """
    torch.manual_seed(0)
    topics = len(_TOPICS)
    y = torch.arange(num_nodes) % topics
    x = 0.25 * torch.randn(topics, num_features)[y] + torch.randn(num_nodes, num_features)
    citing, cited = torch.randint(num_nodes, (2, num_citations))
    on_topic = torch.rand(num_citations) < 0.7
    cited = torch.where(on_topic, cited - y[cited] + y[citing], cited)
    train_mask = torch.rand(num_nodes) < 0.2
    edge_index = to_undirected(torch.stack([citing, cited]))
    return Data(x=x, y=y, edge_index=edge_index, train_mask=train_mask, test_mask=~train_mask)
