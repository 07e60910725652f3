"""examples/kafka.py, against the mock cluster that librdkafka runs on loopback."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import pytest
from confluent_kafka import Producer

import gnnserve
from tests.servers import ROOT, Command
from tests.streams.summing import Summing, paid, payments
from tests.waiting import PATIENCE_SECONDS, free_ports, wait_until

ROUNDS, EVENTS_A_ROUND = 6, 1500


def event(number):
    """Every 500th event is one that cannot be applied."""
    payment = {"id": f"p{number}", "from": 0, "to": 3, "amount": 1}
    faults = [b"\xff{", json.dumps(payment | {"to": 99}), json.dumps({"id": "bare"})]
    return json.dumps(payment) if number % 500 else faults[number // 500 % 3]


@pytest.mark.slow
def test_each_event_is_applied_once_through_kills_of_the_consumer_and_the_server(tmp_path):
    bundle = gnnserve.pack(tmp_path / "b", model=Summing(), data=payments(), build=Summing)
    [port], refused = free_ports(1), tmp_path / "refused.jsonl"
    producer, last_offsets = Producer({"test.mock.num.brokers": 1}), {}
    [broker] = producer.list_topics(timeout=PATIENCE_SECONDS).brokers.values()

    def delivered(error, message):
        assert not error
        last_offsets[f"payments-{message.partition()}"] = message.offset()

    with ExitStack() as stack:

        def start_server():
            flags = "--state-dir", tmp_path / "state", "--port", port, "--compact-after", 20
            return stack.enter_context(Command("serve", bundle, *flags))

        def start_consumer():
            words = f"{broker.host}:{broker.port}", "payments", f"127.0.0.1:{port}", refused
            process = subprocess.Popen([sys.executable, ROOT / "examples/kafka.py", *words])
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        server, consumer, num_cut_short = start_server(), None, 0
        for turn in range(ROUNDS):
            before = server.client.offsets()
            for number in range(turn * EVENTS_A_ROUND, (turn + 1) * EVENTS_A_ROUND):
                producer.produce("payments", event(number), str(number), on_delivery=delivered)
            assert not producer.flush(PATIENCE_SECONDS)
            consumer = consumer or start_consumer()
            wait_until(lambda: server.client.offsets() != before)  # noqa: B023
            if turn % 3 == 1:
                server.process.kill()
                server.process.wait()
                server = start_server()
            else:
                consumer.kill()
                consumer.wait()
                num_cut_short += server.client.offsets() != last_offsets
                consumer = None
        start_consumer()
        wait_until(lambda: server.client.offsets() == last_offsets)
        total = ROUNDS * EVENTS_A_ROUND
        assert paid(server, [3]) == [total - total // 500]
    assert num_cut_short

    # An event that was applied twice would have been refused for its key, and would be here too.
    lines = map(json.loads, refused.read_text().splitlines())
    set_aside = {(line["source"], line["offset"]): line["event"] for line in lines}
    assert sorted(Counter(text[:9] for text in set_aside.values()).values()) == [6, 6, 6]
