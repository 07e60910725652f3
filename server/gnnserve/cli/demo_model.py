"""The demo's graphs, and the two-layer GCN that it trains on them."""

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
    """A graph and its class names. Raises DataError."""
    if name not in _PLANETOID:
        return _citations(), _TOPICS
    name = _PLANETOID[name]
    with tempfile.TemporaryDirectory() as scratch:  # PyG writes beside the files that it reads
        try:
            if root:
                if not (raw := root / name / "raw").is_dir():
                    raise DataError(f"--data-root should hold {raw}, and does not")
                (copy := Path(scratch, name, "raw")).mkdir(parents=True)
                for file in raw.iterdir():
                    shutil.copyfile(file, copy / file.name)
            dataset = Planetoid(scratch, name, transform=NormalizeFeatures())
        except DataError:
            raise
        except Exception as error:
            hint = "" if root else ". Without a network, give its folder as --data-root"
            raise DataError(f"cannot load {name}: {summary(error)}{hint}") from error
        return dataset[0], [f"class {number}" for number in range(dataset.num_classes)]


def train(data: Data, num_classes: int) -> tuple[GCN, Tensor]:
    """A trained model, and its outputs on the whole graph."""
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
    """torch's threads spin as they wait for each other, which on a busy machine takes minutes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _citations(num_nodes: int = 3000, num_citations: int = 9000, num_features: int = 32) -> Data:
    """Papers whose words hint weakly at their topic, and which mostly cite that same topic."""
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
