"""Score members of a trading site for fraud, while its ratings come in day by day.

    python examples/fraud.py soc-sign-bitcoinotc.csv

The file is the Bitcoin OTC trust network from SNAP (Kumar, Spezzano, Subrahmanian and Faloutsos,
2016): source, target, a rating from -10 to 10, and a time, in time order. The ratings are the
site's members' own. The model learns from the first half who is about to be rated below zero. The
second half is then replayed into the server, which scores each day's members beforehand.

The graph holds the ratings of the last 30 days, and the model gives newer ones more weight. A
watcher keeps the set of members whose risk is above one half.
"""

import sys
import tempfile
import threading
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import DirGNNConv, GraphConv

import gnnserve
from gnnserve_client import Change, Client, UnavailableError

DAY = 86400  # All times are in seconds.
WINDOW = 30 * DAY
THRESHOLD = 0.0  # The model's output is a logit, so this is a risk of one half.
CHECKED_DAYS = 5


class Scorer(torch.nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.first = GraphConv(3, width, aggr="mean")
        self.second = DirGNNConv(GraphConv(width, width, aggr="mean"))
        self.head = torch.nn.Linear(width, 1)

    def forward(self, data):
        # The times are float64, because float32 would round them to about two minutes.
        age = (data.now - data.time).float()
        weight = data.rating / 10 * torch.exp(-age / WINDOW)
        x = self.first(data.x.log1p(), data.edge_index, weight).relu()
        return self.head(self.second(x, data.edge_index).relu()).squeeze(1)


def counts_of(ratings):
    """Return some ratings' members, and how many ratings each gave, got good, and got bad."""
    source, target, rating = ratings[:, :3].astype(int).T
    members = np.union1d(source, target)
    columns = []
    for ids in (source, target[rating > 0], target[rating < 0]):
        columns.append(np.bincount(members.searchsorted(ids), minlength=len(members)))
    return members, np.stack(columns, axis=1)


def graph_of(ratings, now):
    """Return the ids of all members so far, and the graph of the ratings in the window."""
    members, counts = counts_of(ratings)
    recent = ratings[ratings[:, 3] >= now - WINDOW]
    return members, Data(
        x=torch.tensor(counts).float(),
        edge_index=torch.tensor(members.searchsorted(recent[:, :2].T)),
        rating=torch.tensor(recent[:, 2]).float(),
        time=torch.tensor(recent[:, 3]),
        now=torch.tensor(now, dtype=torch.float64),
    )


def train(ratings):
    """Train a model to predict, from the graph at many moments, which next ratings are bad."""
    torch.manual_seed(0)
    model = Scorer()
    lessons = []
    for end in range(len(ratings) // 2, len(ratings), 200):
        members, data = graph_of(ratings[:end], ratings[end, 3])
        # A lesson asks about the next 200 ratings, apart from those whose target is still new.
        coming = ratings[end : end + 200]
        coming = coming[np.isin(coming[:, 1], members)]
        is_bad = torch.tensor(coming[:, 2] < 0)
        lessons.append((data, members.searchsorted(coming[:, 1]), is_bad))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for _ in range(10):
        for data, rows, is_bad in lessons:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(data)[rows], is_bad.float()).backward()
            optimizer.step()
    return model.eval()


class Watcher(threading.Thread):
    """A `Watcher` keeps the set of members who are above the threshold."""

    def __init__(self, client):
        super().__init__()
        self.client = client
        self.risky = set()
        self.num_alerts = 0
        self.changed = threading.Condition()

    def run(self):
        with suppress(UnavailableError):  # The loop ends when the client is closed.
            for crossed in self.client.watch(above=THRESHOLD):
                with self.changed:
                    for member, output in zip(crossed.ids, crossed.outputs, strict=True):
                        if output > THRESHOLD:
                            self.risky.add(member)
                            self.num_alerts += 1
                        else:
                            self.risky.remove(member)
                    self.changed.notify_all()


def replay(client, watcher, model, ratings, start):
    """Send the ratings from `start` on to the server, one day at a time.

    Before each day is sent, yield the scores of the members who are about to be rated. On a few
    days, check the server's outputs and alerts against plain PyG.
    """
    days, first_of_each_day = np.unique(ratings[start:, 3] // DAY, return_index=True)
    begins = start + first_of_each_day
    ends = [*begins[1:], len(ratings)]
    checked_days = days[np.linspace(0, len(days) - 1, CHECKED_DAYS + 1)[1:].astype(int)]
    for day, begin, end in zip(days, begins, ends, strict=True):
        source, target, rating, time = ratings[begin:end].T
        source, target = source.astype(int), target.astype(int)
        members, counts = counts_of(ratings[begin:end])
        change = Change().add_nodes(members, np.zeros((len(members), 3)), exist_ok=True)
        # Assuming that the day's new members have been added lets them get a score too.
        yield client.predict(target, assuming=change).outputs

        midnight = (day + 1) * DAY
        change.add_edges(source, target, rating=rating, time=time)
        change.add_to_features(members, counts)
        change.set_graph(now=midnight)
        change.remove_edges_before("time", midnight - WINDOW)
        client.update(change, source="ratings", offset=end - 1)
        if day in checked_days:
            check_against_pyg(client, watcher, model, *graph_of(ratings[:end], midnight))


def check_against_pyg(client, watcher, model, members, data):
    """Exit unless the server's outputs, and the watcher's set, are what plain PyG gives."""
    with torch.no_grad():
        reference = model(data).numpy()
    tolerance = 1e-4 * max(1, np.abs(reference).max())
    served = client.predict(members)
    error = np.abs(served.outputs - reference).max()
    if error > tolerance:
        sys.exit("The served answers are not exact")
    surely_risky = set(members[reference > THRESHOLD + tolerance])
    maybe_risky = set(members[reference > THRESHOLD - tolerance])
    with watcher.changed:
        if not watcher.changed.wait_for(lambda: surely_risky <= watcher.risky <= maybe_risky, 60):
            sys.exit("The alerts are not exact")
    print(
        f"Version {served.graph_version}: {len(members):,} members, {data.num_edges:,} ratings in"
        f" the window, {len(watcher.risky)} at risk, within {error:.0e} of PyG"
    )


def main(path):
    ratings = np.loadtxt(path, delimiter=",")
    half = len(ratings) // 2
    model = train(ratings[:half])
    members, data = graph_of(ratings[:half], ratings[half, 3])
    with (
        tempfile.TemporaryDirectory() as state,
        gnnserve.serve(model, data, ids=members, state_dir=state, port=0, metrics_port=0) as server,
        Client(server.address) as client,
    ):
        watcher = Watcher(client)
        watcher.start()
        scores = np.concatenate(list(replay(client, watcher, model, ratings, half)))
    watcher.join()
    print(f"The watcher raised {watcher.num_alerts:,} alerts")
    bad = ratings[half:, 2] < 0
    # The AUC is the chance that a bad rating has a higher score than a good one. A tie counts half.
    differences = scores[bad][:, None] - scores[~bad]
    auc = (np.sign(differences).mean() + 1) / 2
    print(f"AUC for the {bad.sum():,} bad ratings among the last {len(bad):,}: {auc:.2f}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
