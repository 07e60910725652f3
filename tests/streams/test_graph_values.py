"""Values that belong to the whole graph, such as a clock."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.nn import GraphConv

import gnnserve
from gnnserve_client import Attribute, Change, InvalidRequestError
from tests import typed
from tests.graphs import FEATURES, assert_exact, oracle
from tests.live.logs import compacted
from tests.servers import Served, ServedBundle
from tests.streams.timed import DecayingShop, outputs_of, recency, timed_graph, timed_shop


def mixed_in(h, data, now):
    return h + torch.sin(now.float() * torch.arange(8) / 9)


# Each of these takes the hidden rows, the data and the clock. It gives new rows, edge weights or
# a mask of edges.
USES = {
    "first": lambda h, data, now: h * torch.cos(now).float(),
    "encoded": mixed_in,
    "expanded": lambda h, data, now: torch.cat([h[:, 1:], now.float().sin().expand(len(h), 1)], 1),
    "filler": lambda h, data, now: torch.ones(data.num_edges) * now.float().sin(),
    "matrix": lambda h, data, now: h @ (torch.eye(8) * now.float().sin() + 0.1),
    "in-place": lambda h, data, now: h.mul_(now.clone().sub_(100).float().cos()),
    "decay": lambda h, data, now: recency(now, data.edge_time),
    "window": lambda h, data, now: now - data.edge_time < 60,
    "copied": lambda h, data, now: h * copy.deepcopy(now).float().cos(),
    "python": lambda h, data, now: h * np.cos(float(now)),
    "numpy": lambda h, data, now: h * torch.tensor(np.cos(now.cpu().numpy())).to(h),
}


class Clocked(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use = use
        self.convs = nn.ModuleList([GraphConv(FEATURES, 8), GraphConv(8, 8), GraphConv(8, 3)])

    def forward(self, data):
        h, edges, weights = data.x, data.edge_index, None
        for number, conv in enumerate(self.convs):
            if number == (1 if self.use == "first" else 2):
                used = USES[self.use](h, data, data.now)
                if used.dtype == torch.bool:
                    edges = edges[:, used]
                elif used.dim() == 1:
                    weights = used
                else:
                    h = used
            h = conv(h, edges, weights).tanh()
        return h


def assert_follows_the_clock(served, model, data):
    ids = range(data.num_nodes)
    for now in (107.5, 131.0):
        data.now = torch.tensor(now, dtype=torch.float64) if torch.is_tensor(data.now) else now
        change, expected = Change().set_graph(now=now), oracle(model, data)
        assert_exact(served.predict(ids[:5], assuming=change), expected[:5])
        assert_exact(served.predict(ids, assuming=change), expected)
        served.client.update(change)
        assert_exact(served.predict(ids), expected)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("plan", ["layered", "subgraph"])
@pytest.mark.parametrize("use", USES)
def test_answers_follow_the_clock(use, plan, compiled, state):
    torch.manual_seed(0)
    model, data = Clocked(use), timed_graph()
    plan = "auto" if plan == "layered" else plan
    with Served(model, data.clone(), state_dir=state, plan=plan, compile=compiled) as served:
        before = served.client.describe()
        assert before.graph_attributes == {"now": Attribute("float64", ())}
        assert before.compiled == (compiled and use not in ("copied", "python", "numpy"))
        assert_follows_the_clock(served, model, data)
        assert served.client.describe().plan == before.plan != "whole"


@pytest.mark.parametrize("is_tensor", [True, False], ids=["tensor", "python"])
def test_the_clock_moves_on_the_device(is_tensor, decaying, device, state):
    data = timed_graph()
    data.now = data.now if is_tensor else 100.0
    with Served(decaying, data.clone(), state_dir=state, device=device) as served:
        assert_follows_the_clock(served, decaying, data)


def test_only_what_depends_on_a_value_becomes_stale(compiled, state, never_idle):
    model, data = DecayingShop(), timed_shop(typed.COUNTS)
    data.unread = torch.zeros(2)
    with Served(model, data.clone(), state_dir=state, compile=compiled, keep="unread") as served:
        served.client.update(Change().set_graph(unread=[1, 2]))
        assert served.metric("gnnserve_stale_nodes") == 0
        served.client.update(Change().set_graph(now=120))
        assert served.metric("gnnserve_stale_nodes") == typed.COUNTS["user"]
        data.now += 20
        for name, expected in outputs_of(model, data).items():
            assert_exact(served.predict(range(len(expected)), node_type=name), expected.numpy())


def test_layers_before_the_first_use_stay_fresh(decaying, compiled, state, never_idle):
    with Served(decaying, timed_graph(), state_dir=state, compile=compiled) as served:
        served.client.update(Change().set_graph(now=120))
        [fresh] = served.server._tasks.runtime.model.plan.state.fresh.values()
        assert fresh.array[:120].all()


# Each of these takes a layer, its inputs, and whether the clock has passed a moment.
SWITCHES = {
    "operations": lambda conv, x, edges, late: conv(x, edges) - (x.mean() if late else 0),
    "operand": lambda conv, x, edges, late: conv([x, conv(x, edges)][late], edges),
    "direction": lambda conv, x, edges, late: conv(x, [edges, edges.flip(0)][late]),
    "index": lambda conv, x, edges, late: conv(x, edges[[1, 0] if late else [0, 1]]),
    "result": lambda conv, x, edges, late: [conv(x, edges), x - x.mean(0)][late],
    "axis": lambda conv, x, edges, late: conv(x, edges).softmax(0 if late else 1),
}


class Switching(nn.Module):
    def __init__(self, switch):
        super().__init__()
        self.switch = switch
        self.conv = GraphConv(FEATURES, FEATURES)

    def forward(self, data):
        return SWITCHES[self.switch](self.conv, data.x, data.edge_index, bool(data.now > 120))


class Rewiring(Switching):
    def forward(self, data):
        edges, is_recent = data.edge_index, data.edge_time > data.now - 100
        rewired = edges * is_recent if self.switch else torch.where(is_recent, edges, edges.flip(0))
        return self.conv(data.x, rewired)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("multiplies", [True, False])
def test_a_mask_that_rewires_edges_is_exact_although_it_is_all_true_at_first(multiplies, state):
    model, data = Rewiring(multiplies), timed_graph()
    with Served(model, data.clone(), state_dir=state) as served:
        assert "decide which nodes an edge joins" in served.client.describe().plan_reason
        assert_follows_the_clock(served, model, data)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("now", [100.0, torch.tensor(100.0).double()], ids=["python", "tensor"])
def test_a_value_that_leads_into_other_code_moves_the_server_to_a_safe_plan(now, switch, state):
    model, data = Switching(switch), timed_graph().update({"now": now})
    with Served(model, data.clone(), state_dir=state) as served:
        served.predict([0], assuming=Change().set_graph(now=150))
        assert served.client.describe().plan == "layered"
        assert_follows_the_clock(served, model, data)
        described = served.client.describe()
        assert described.plan == "whole"
        assert "graph-level value now" in described.plan_reason


class Hourly(nn.Module):
    def __init__(self):
        super().__init__()
        self.hours = nn.Embedding(24, FEATURES)

    def forward(self, x, hour, scale):
        return (x + self.hours(hour)) * scale


@pytest.fixture(scope="module")
def hourly():
    values = {"hour": torch.tensor(3), "scale": torch.ones(FEATURES)}
    with Served(Hourly(), timed_graph().update(values)) as served:
        yield served


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"hour": 24}, "hour has 24 for the graph, which is used as an index"),
        ({"hour": 1.5}, "no value of int64"),
        ({"scale": [1, 2]}, r"scale has shape \[2\], and needs \[6\]"),
        ({"scale": np.inf}, "not finite"),
        ({"now": 1}, "reads only 'hour' or 'scale'"),
    ],
)
def test_a_faulty_value_is_refused(hourly, values, message):
    assert not hourly.predict([0], assuming=Change().set_graph(hour=[23], scale=0)).any()
    with pytest.raises(InvalidRequestError, match=message):
        hourly.predict([0], assuming=Change().set_graph(**values))


def test_a_value_outlasts_restarts_compactions_and_snapshots(timed_bundle, decaying, log):
    expected = oracle(decaying, timed_graph().update({"now": torch.tensor(133.0)}))
    with ServedBundle(timed_bundle, **log.flags) as served:
        served.client.update(Change().set_graph(now=133))
    for _ in range(2):
        with ServedBundle(timed_bundle, compact_after=1, **log.flags) as served:
            assert_exact(served.predict(range(120)), expected)
            snapshot = served.client.snapshot()
            if served.metric("gnnserve_uncompacted_changes"):
                compacted(served)
    assert gnnserve.load_graph(snapshot)[0].now.equal(torch.tensor(133.0).double())
