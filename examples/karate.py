"""Train a model, pack it, serve it and call it, all in one script.

Run the script with `python examples/karate.py`.
"""

import subprocess
import sys

import torch
import torch.nn.functional as F
from torch_geometric.datasets import KarateClub
from torch_geometric.nn import GCNConv

import gnnserve
from gnnserve_client import Client

# Zachary's karate club is a graph of 34 members, and comes with PyG.
dataset = KarateClub()
data = dataset[0]
members = [f"member-{number}" for number in range(1, data.num_nodes + 1)]
groups = ["north", "east", "south", "west"]


class Net(torch.nn.Module):
    def __init__(self, hidden=16):
        super().__init__()
        self.conv1 = GCNConv(dataset.num_features, hidden)
        self.conv2 = GCNConv(hidden, dataset.num_classes)

    def forward(self, x, edge_index):
        x = F.dropout(self.conv1(x, edge_index).relu(), training=self.training)
        return self.conv2(x, edge_index)


# 1. Train the model, as you always do.
torch.manual_seed(0)
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(200):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(data.x, data.edge_index), data.y)
    loss.backward()
    optimizer.step()
model.eval()
outputs = model(data.x, data.edge_index)

# 2. Pack the model and the graph into a bundle. Of this script's code, the bundle takes only the
# class Net, so the server never runs the training again.
gnnserve.pack(
    "karate.bundle",
    model=model,
    data=data,
    build=Net,
    ids=members,
    classes=groups,
    expect=outputs,
)

# 3. Serve the bundle. In a shell, you would run `gnnserve serve karate.bundle --port 50151`.
flags = ["--port", "50151", "--metrics-port", "0"]
server = subprocess.Popen([sys.executable, "-m", "gnnserve", "serve", "karate.bundle", *flags])

# 4. Call the server. An application needs only the SDK, and no torch.
try:
    with Client("127.0.0.1:50151") as client:
        client.wait_ready()
        prediction = client.predict(["member-1", "member-34"])
        print(prediction.labels)
        print(prediction.top_k(2))

        offline = [groups[best] for best in outputs.argmax(dim=1)]
        served = client.predict(members).labels
        matches = sum(a == b for a, b in zip(served, offline, strict=True))
        print(f"{matches} of {len(members)} labels match the model's own")
finally:
    server.terminate()
    server.wait()
