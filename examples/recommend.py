"""Train a recommender on a generated shop, pack it, serve it, and ask it what to offer.

Users have no features, so their inputs come from an embedding table. Each user favours one genre.
"""

import subprocess
import sys

import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import ToUndirected

import gnnserve
from gnnserve_client import Client, Links, Nodes

USERS = 300
BOOKS = 200
PURCHASES = 2400
GENRES = ["crime", "history", "poetry", "science"]
BUYS = ("user", "buys", "book")


class Recommender(torch.nn.Module):
    def __init__(self, metadata, width):
        super().__init__()
        self.users = torch.nn.Embedding(USERS, width)
        self.books = torch.nn.Linear(len(GENRES), width)
        self.gnn = to_hetero(GraphSAGE(width, width, num_layers=2), metadata)
        self.head = torch.nn.Linear(width, 1)

    def forward(self, data):
        x_dict = {"user": self.users.weight, "book": self.books(data["book"].x)}
        return self.gnn(x_dict, data.edge_index_dict)

    def decode(self, z_dict, index):
        users = z_dict["user"][index[0]]
        books = z_dict["book"][index[1]]
        return self.head(users * books).view(-1)


# 1. Train the model, as you already do.
torch.manual_seed(0)
buyers = torch.randint(USERS, (PURCHASES,))
bought = torch.randint(BOOKS, (PURCHASES,))
# The genre of a book or a user is its number modulo 4. Move each purchase to its buyer's genre.
bought += buyers % len(GENRES) - bought % len(GENRES)
purchases = torch.stack([buyers, bought])
data = HeteroData()
data["user"].num_nodes = USERS
data["book"].x = F.one_hot(torch.arange(BOOKS) % len(GENRES)).float()
data[BUYS].edge_index = purchases
data = ToUndirected()(data)

model = Recommender(data.metadata(), width=16)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(40):
    optimizer.zero_grad()
    z_dict = model(data)
    # Each purchase should score higher than a random book does for the same buyer.
    negatives = torch.stack([buyers, torch.randint(BOOKS, (PURCHASES,))])
    loss = F.softplus(model.decode(z_dict, negatives) - model.decode(z_dict, purchases)).mean()
    loss.backward()
    optimizer.step()

# 2. Pack the model and the graph into a bundle. `args` can leave out `metadata`, because gnnserve
# passes the graph's metadata to Recommender when it rebuilds the model.
titles = [f"{GENRES[row % len(GENRES)]}-{row}" for row in range(BOOKS)]
gnnserve.pack(
    "shop.bundle",
    model=model,
    data=data,
    build=Recommender,
    args={"width": 16},
    ids={"book": titles},
    links={BUYS: "decode"},
)

# 3. Serve the bundle. In a shell, you would run `gnnserve serve shop.bundle --port 50152`.
flags = ["--port", "50152", "--metrics-port", "0"]
server = subprocess.Popen([sys.executable, "-m", "gnnserve", "serve", "shop.bundle", *flags])

# 4. Call the server.
try:
    with Client("127.0.0.1:50152") as client:
        client.wait_ready()
        print("Offer user 2:", client.top_links([2], k=3).ids[0])

        user, links = client.predict_many(
            [Nodes([2], "user"), Links([(2, "poetry-6"), (2, "crime-8")])]
        )
        print("Their embedding has shape", user.outputs.shape, "and they score", links.scores)

        offers = client.top_links(range(USERS), k=1).ids
        matches = 0
        for user_id, [title] in enumerate(offers):
            favourite_genre = GENRES[user_id % len(GENRES)]
            if title.startswith(favourite_genre):
                matches += 1
        print(f"{matches / USERS:.0%} of users are offered a new book of their own genre")
finally:
    server.terminate()
    server.wait()
