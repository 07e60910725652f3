"""Score members of a trading site for fraud, while its ratings come in day by day.

    python examples/fraud.py soc-sign-bitcoinotc.csv

The file is the Bitcoin OTC trust network from SNAP (Kumar, Spezzano, Subrahmanian and Faloutsos,
2016): source, target, a rating from -10 to 10, and a time, in time order. The ratings are the
site's members' own. The model learns from the first half who is about to be rated below zero. The
second half is then replayed into the server, which scores each day's members beforehand.
"""

import sys
import tempfile

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import DirGNNConv, GraphConv

import gnnserve
from gnnserve_client import Change, Client

CHECKED_DAYS = 5
SECONDS_PER_DAY = 86400


class Scorer(torch.nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.first = GraphConv(3, width, aggr="mean")
        self.second = DirGNNConv(GraphConv(width, width, aggr="mean"))
        self.head = torch.nn.Linear(width, 1)

    def forward(self, x, edge_index, edge_weight):
        x = self.first(x, edge_index, edge_weight).relu()
        return self.head(self.second(x, edge_index).relu()).squeeze(1)


def scale(counts):
    """Turn counts of ratings into the model's features.

    The server is given this function as its `transform`, so the replay can send plain counts.
    """
    return counts.log1p()


def counts_of(members, ratings):
    """Count each member's ratings given, good ratings received and bad ratings received."""
    source, target, rating = ratings[:, :3].astype(int).T
    columns = []
    for ids in (source, target[rating > 0], target[rating < 0]):
        count_by_id = np.bincount(ids, minlength=max(members) + 1)
        columns.append(count_by_id[members])
    return np.stack(columns, axis=1)


def graph_of(ratings):
    """Return the sorted ids of the members in some ratings, and the graph of those ratings."""
    members, rows = np.unique(ratings[:, :2].astype(int), return_inverse=True)
    return members, Data(
        x=scale(torch.tensor(counts_of(members, ratings)).float()),
        edge_index=torch.tensor(rows.reshape(-1, 2).T),
        edge_weight=torch.tensor(ratings[:, 2] / 10).float(),
    )


def outputs(model, data):
    return model(data.x, data.edge_index, data.edge_weight)


def train(ratings):
    """Train a model to predict, from the graph at a few moments, which next ratings are bad."""
    torch.manual_seed(0)
    model = Scorer()
    lessons = []
    for end in range(len(ratings) // 2, len(ratings), 1000):
        members, data = graph_of(ratings[:end])
        # A lesson asks about the next 1,000 ratings, apart from those whose target is still new.
        coming = ratings[end : end + 1000]
        coming = coming[np.isin(coming[:, 1], members)]
        rows = members.searchsorted(coming[:, 1])
        is_bad = torch.tensor(coming[:, 2] < 0)
        lessons.append((data, rows, is_bad))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(25):
        for data, rows, is_bad in lessons:
            optimizer.zero_grad()
            loss = F.binary_cross_entropy_with_logits(outputs(model, data)[rows], is_bad.float())
            loss.backward()
            optimizer.step()
    return model.eval()


def replay(client, model, ratings, start):
    """Send the ratings from `start` on to the server, one day at a time.

    Before each day is sent, yield the scores of the members who are about to be rated. On a few
    days, check the server's outputs against plain PyG.
    """
    _, first_of_each_day = np.unique(ratings[start:, 3] // SECONDS_PER_DAY, return_index=True)
    begins = start + first_of_each_day
    ends = [*begins[1:], len(ratings)]
    checked_days = set(np.linspace(0, len(begins) - 1, CHECKED_DAYS + 1)[1:].astype(int))
    for day, (begin, end) in enumerate(zip(begins, ends, strict=True)):
        source, target = ratings[begin:end, :2].astype(int).T
        members = np.union1d(source, target)
        change = Change().add_nodes(members, np.zeros((len(members), 3)), exist_ok=True)
        # Assuming that the day's new members have been added lets them get a score too.
        yield client.predict(target, assuming=change).outputs

        change.add_edges(source, target, edge_weight=ratings[begin:end, 2] / 10)
        change.set_features(members, counts_of(members, ratings[:end]))
        version = client.update(change, request_id=f"day-{day}")
        if day in checked_days:
            check_against_pyg(client, model, ratings[:end], version)


def check_against_pyg(client, model, ratings, version):
    """Exit unless the server scores every member as plain PyG does on the graph of `ratings`."""
    members, data = graph_of(ratings)
    with torch.no_grad():
        reference = outputs(model, data).numpy()
    error = np.abs(client.predict(members).outputs - reference).max()
    print(f"Version {version}: {len(members):,} members, within {error:.0e} of PyG")
    if error > 1e-4 * max(1, np.abs(reference).max()):
        sys.exit("The served answers are not exact")


def main(path):
    ratings = np.loadtxt(path, delimiter=",")
    half = len(ratings) // 2
    model = train(ratings[:half])
    members, data = graph_of(ratings[:half])
    with (
        tempfile.TemporaryDirectory() as state,
        gnnserve.serve(
            model, data, ids=members, transform=scale, state_dir=state, port=0, metrics_port=0
        ) as server,
        Client(server.address) as client,
    ):
        scores = np.concatenate(list(replay(client, model, ratings, half)))
    bad = ratings[half:, 2] < 0
    # The AUC is the chance that a bad rating has a higher score than a good one. A tie counts half.
    differences = scores[bad][:, None] - scores[~bad]
    auc = (np.sign(differences).mean() + 1) / 2
    print(f"AUC for the {bad.sum():,} bad ratings among the last {len(bad):,}: {auc:.2f}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
