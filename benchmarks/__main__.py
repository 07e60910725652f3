"""The comparisons, each of which ends in ratios. The tables are Markdown."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import (
    changing,
    explaining,
    overloading,
    ranking,
    reading,
    release,
    release_rounds,
    replicating,
    scaling,
    sharing,
    streaming,
    warm_up,
)
from benchmarks.contest import Contest, Entrant
from gnnserve.cli.load import Load
from gnnserve.cli.load_results import plot

BATCHES, SINGLES, LONE = Load(32, 4), Load(1, 32), Load(1, 1)
COMPUTE = "--plan subgraph --no-answer-cache"
AFRESH = f"{COMPUTE} --no-cached-loader"
OURS, STOCK, NOOP = Entrant("gnnserve"), Entrant("stock PyG", "stock"), Entrant("no-op", "noop")
PICTURE = Path("docs/latency.png")


class Ratio(NamedTuple):
    name: str
    value: float

    def __str__(self) -> str:
        return f"| {self.name} | {self.value:.2f} |"


def transport(contest: Contest) -> Iterator[Ratio]:
    others = [Entrant("gnnserve, 3 layers", model="sage-3"), Entrant("gnnserve, GCN", model="gcn")]
    entrants = [OURS, *others, Entrant("gnnserve, merge=False", merge=False), NOOP]
    batches, singles, lone = contest.run([BATCHES, SINGLES, LONE], entrants, rounds=24)
    for load, scores in ((BATCHES, batches), (SINGLES, singles)):
        rate = scores[OURS.name].nodes_per_second
        yield Ratio(f"{load}: rate over no-op", rate / scores[NOOP.name].nodes_per_second)
        for other in others:
            yield Ratio(
                f"{load}: {other.name} over 2-layer SAGE",
                scores[other.name].nodes_per_second / rate,
            )
    p50 = lone[OURS.name].milliseconds(50) / lone[NOOP.name].milliseconds(50)
    yield Ratio(f"{LONE}: p50 over no-op", p50)


def http(contest: Contest) -> Iterator[Ratio]:
    unmerged, as_json = Entrant("gRPC, merge=False", merge=False), Entrant("HTTP", over_http=True)
    loads = [BATCHES, SINGLES, LONE]
    tables = contest.run(loads, [Entrant("gRPC"), unmerged, as_json], rounds=8)
    for load, scores in zip(loads, tables, strict=True):
        ratio = scores[as_json.name].nodes_per_second / scores[unmerged.name].nodes_per_second
        yield Ratio(f"{load}: HTTP over gRPC with merge=False", ratio)


def explanations(contest: Contest) -> Iterator[Ratio]:
    outcomes = explaining.compare(contest)
    ours = outcomes.pop(explaining.OURS)
    for name, peer in outcomes.items():
        yield Ratio(f"explain: precision over {name}", ours.precision / peer.precision)
        yield Ratio("its speed over the same", peer.seconds / ours.seconds)


def peers(contest: Contest) -> Iterator[Ratio]:
    for load, peer in ((BATCHES, STOCK), (SINGLES, Entrant("Triton", "triton"))):
        [scores] = contest.run([load], [OURS, peer])
        yield Ratio(
            f"{load}: rate over {peer.name}",
            scores[OURS.name].nodes_per_second / scores[peer.name].nodes_per_second,
        )


def subgraph(contest: Contest) -> Iterator[Ratio]:
    ours, unmerged = (
        Entrant("subgraph", arguments=AFRESH),
        Entrant("subgraph, merge=False", arguments=AFRESH, merge=False),
    )
    for load in (BATCHES, SINGLES):
        [scores] = contest.run([load], [ours, unmerged, STOCK])
        yield Ratio(
            f"{load}: subgraph over stock PyG",
            scores[ours.name].nodes_per_second / scores[STOCK.name].nodes_per_second,
        )
        yield Ratio(
            "the same with merge=False",
            scores[unmerged.name].nodes_per_second / scores[STOCK.name].nodes_per_second,
        )


def fanout(contest: Contest) -> Iterator[Ratio]:
    ours = Entrant("subgraph, fan-out 15,10", arguments=f"{COMPUTE} --fanout 15,10", sampled=True)
    peer = Entrant("stock PyG, fan-out 15,10", "stock", "15,10", sampled=True)
    for load in (BATCHES, SINGLES):
        [scores] = contest.run([load], [ours, peer], rounds=8)
        yield Ratio(
            f"{load}: both at fan-out 15,10",
            scores[ours.name].nodes_per_second / scores[peer.name].nodes_per_second,
        )


def typed(contest: Contest) -> Iterator[Ratio]:
    ours = Entrant("subgraph, two types", arguments=AFRESH, model="shop")
    peer = Entrant("stock PyG, two types", "stock", "-1,-1 shop", model="shop")
    for load in (BATCHES, SINGLES):
        [scores] = contest.run([load], [ours, Entrant("gnnserve, two types", model="shop"), peer])
        ratio = scores[ours.name].nodes_per_second / scores[peer.name].nodes_per_second
        yield Ratio(f"{load}: subgraph over stock PyG, with two node types", ratio)


def loader(contest: Contest) -> Iterator[Ratio]:
    for name, flags in (("exact", ""), ("fan-out 15,10", "--fanout 15,10")):
        on, off = (
            Entrant(
                f"{name}, {switch}", arguments=f"{COMPUTE} {flags} {switch}", sampled=bool(flags)
            )
            for switch in ("--cache-size 16MiB", "--no-cached-loader")
        )
        for load in (BATCHES, Load(32, 4, skewed=True)):
            [scores] = contest.run([load], [on, off], rounds=16)
            yield Ratio(
                f"{load.calls}, {name}: cached loader on over off",
                scores[on.name].nodes_per_second / scores[off.name].nodes_per_second,
            )


def warm(contest: Contest) -> Iterator[Ratio]:
    seconds = warm_up.compare(contest)
    ours = seconds["warm-up"]
    yield Ratio("warm-up: speed over BasicGNN.inference", seconds["BasicGNN.inference"] / ours)
    yield Ratio("its time on ten times the graph", seconds["warm-up, ten times the graph"] / ours)


def kept(contest: Contest) -> Iterator[Ratio]:
    warm_up.print_memory(contest)
    yield from ()


def live(contest: Contest) -> Iterator[Ratio]:
    name, play = "gnnserve, with a write before each call", changing.Changing.feature_and_read
    ours, peer = changing.against(contest, STOCK, BATCHES, name, play)
    ratio = ours.nodes_per_second / peer.nodes_per_second
    yield Ratio(f"{BATCHES}, each after a durable write: rate over stock PyG", ratio)


def what_if(contest: Contest) -> Iterator[Ratio]:
    name, play = "gnnserve, assuming a new node with 10 edges", changing.Changing.what_if
    ours, peer = changing.against(contest, STOCK, LONE, name, play)
    ratio = peer.milliseconds(50) / ours.milliseconds(50)
    yield Ratio("what-if for a new node: speed at p50 over stock PyG's call for one", ratio)


def edges(contest: Contest) -> Iterator[Ratio]:
    loads = [Load(1, 1), Load(1, 32), Load(1000, 1), Load(1000, 4)]
    changing.write_rates(contest, "edges added", changing.Changing.add_edges, loads)
    yield from ()


def fresh(contest: Contest) -> Iterator[Ratio]:
    loads = [Load(1, 1), Load(100, 1), Load(1000, 1)]
    heading = "features set, with every answer kept fresh"
    changing.write_rates(contest, heading, changing.Changing.keep_fresh, loads)
    yield from ()


def window(contest: Contest) -> Iterator[Ratio]:
    rates = streaming.compare_rates(contest)
    sliding = rates.pop(streaming.SLIDING)
    for name, rate in rates.items():
        yield Ratio(f"a sliding window: rate over {name}", sliding / rate)


def window_memory(contest: Contest) -> Iterator[Ratio]:
    _, second, *_, last = streaming.memory_by_turn(contest)
    yield Ratio("a sliding window: memory in its last turn over its second", last / second)


def alerts(contest: Contest) -> Iterator[Ratio]:
    streaming.print_alert_delays(contest)
    yield from ()


def overload(contest: Contest) -> Iterator[Ratio]:
    for name, outcome in overloading.compare(contest, Entrant("subgraph", arguments=AFRESH)):
        yield Ratio(f"5x capacity, {name}: good answers over the peak", outcome.goodput)
        yield Ratio("percent of admitted calls that timed out", 100 * outcome.timed_out)
        yield Ratio("good answers over the rate of 8 callers", outcome.over_moderate)
        yield Ratio("memory at the end over a third of the way in", outcome.growth)
        yield Ratio("share of health checks and scrapes answered in 1 s", outcome.probes)


def tables(contest: Contest) -> Iterator[Ratio]:
    for case in (reading.Case(text, listed) for text in (False, True) for listed in (True, False)):
        with tempfile.TemporaryDirectory() as folder:
            costs = reading.compare(case, Path(folder))
        ours = costs.pop(reading.OURS)
        seconds, peak_bytes = map(min, zip(*costs.values(), strict=True))
        yield Ratio(f"{case}: speed over the faster pandas", seconds / ours.seconds)
        yield Ratio("its memory over the leaner pandas", ours.peak_bytes / peak_bytes)


def scale(contest: Contest) -> Iterator[Ratio]:
    small, large, tight = scaling.compare(contest, BATCHES)
    for name in ("pack_seconds", "pack_bytes", "start_seconds", "peak_bytes"):
        growth = getattr(large, name) / getattr(small, name)
        yield Ratio(f"ten times the size: growth of {scaling.FIGURES[name]}", growth)
    yield Ratio("its rate over that of the small graph", large.rate / small.rate)
    allowed = 1.3 * large.kept_bytes + 1e9
    yield Ratio("its peak over 1.3 x the arrays + 1 GB", large.peak_bytes / allowed)
    yield Ratio("its rate with half of that as --memory", tight.rate / large.rate)


def replicas(contest: Contest) -> Iterator[Ratio]:
    for name, ratio in replicating.compare(contest):
        yield Ratio(f"{name}: changes a second on PostgreSQL over SQLite", ratio)


def second_model(contest: Contest) -> Iterator[Ratio]:
    first, second, both = sharing.compare(contest)
    added = both.resident - first.resident
    yield Ratio("a second model: the memory that it adds over its own state", added / second.state)
    yield Ratio("the same over a server of its own", added / second.resident)


def top_links(contest: Contest) -> Iterator[Ratio]:
    for count, ratio in ranking.compare(contest).items():
        yield Ratio(f"top_links, {count:,} a call: rate over FAISS's flat index", ratio)


def last_release(contest: Contest) -> Iterator[Ratio]:
    set_ups = [name for name in release_rounds.SET_UPS if name != "starting"]
    release.compare(contest, release.LAST_RELEASE, set_ups)
    yield from ()


def crowded(contest: Contest) -> Iterator[Ratio]:
    with release.busy_cores():
        release.compare(contest, release.LAST_RELEASE, ["computed"])
    yield from ()


def start(contest: Contest) -> Iterator[Ratio]:
    release.compare(contest, release.LAST_RELEASE, ["starting"])
    yield from ()


def curves(contest: Contest) -> Iterator[Ratio]:
    afresh = Entrant("gnnserve, computing every answer afresh", arguments=AFRESH)
    entrants = [OURS, afresh, STOCK, Entrant("stock PyG inside Triton", "triton")]
    tables = contest.run([Load(32, 2**power) for power in range(5)], entrants, rounds=2)
    by_name = {each.name: [table[each.name] for table in tables] for each in entrants}
    plot(by_name, "32 nodes a call, from 1, 2, 4, 8 and 16 callers", PICTURE)
    yield from ()


def main() -> None:
    every = transport, peers, subgraph, fanout, typed, loader, warm, kept, live, what_if, edges
    every += fresh, window, window_memory, alerts, overload, tables, scale, replicas
    every += second_model, top_links, http, explanations, last_release, crowded, start, curves
    suites = {suite.__name__: suite for suite in every}
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=8, help="of load on each server, a case")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(Path(scratch), options.device, options.seconds)
        ratios = [ratio for name in options.only for ratio in suites[name](contest)]
    print("\n| ratio | measured |\n| --- | --: |", *ratios, sep="\n")


main()
