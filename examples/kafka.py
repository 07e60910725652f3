"""Apply each payment in a Kafka topic to a served graph, exactly once.

    pip install confluent-kafka
    python examples/kafka.py BROKERS TOPIC SERVER refused.jsonl

A message is JSON, such as {"id": "p1", "from": 7, "to": 3, "amount": 9.5}. Edit `add_event` to
suit your own. The server stores each partition's offset with the change itself, so Kafka's own
offsets are not used. If this program or the server is killed, start it again.
"""

import json
import os
import sys
import time
from collections import defaultdict
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, TopicPartition

from gnnserve_client import (
    Change,
    Client,
    DeadlineExceededError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    UnknownNodeError,
)

BATCH_EVENTS = 500
MALFORMED = KeyError, TypeError, ValueError, RecursionError  # Reading a bad event raises these.


def add_event(change, event):
    key = str(event["id"])
    change.add_edges([event["from"]], [event["to"]], keys=[key], amount=[event["amount"]])


def apply(client, source, messages, refused):
    """Apply some messages of one partition as one change. Set aside any that is refused."""
    first, last = messages[0].offset(), messages[-1].offset()
    where = {"source": source, "first_offset": first, "offset": last}
    try:
        change = Change()
        for message in messages:
            add_event(change, json.loads(message.value()))
        client.update(change, **where)
    except (InvalidRequestError, UnknownNodeError, *MALFORMED) as error:
        if getattr(error, "reason", None) in ("OFFSET_OVERLAP", "READ_ONLY"):
            raise  # The events are not at fault.
        if len(messages) > 1:
            middle = len(messages) // 2
            apply(client, source, messages[:middle], refused)
            apply(client, source, messages[middle:], refused)
            return
        # The event is on disk before its offset is stored. So it may be set aside twice, but is
        # never lost.
        event = (messages[0].value() or b"").decode(errors="backslashreplace")
        print(json.dumps(where | {"event": event, "error": str(error)}), file=refused, flush=True)
        os.fsync(refused.fileno())
        client.update(Change(), **where)


def consume(client, consumer, topic, refused):
    """Go on from the offsets that the server has stored, until something fails."""
    stored = client.offsets()
    found = consumer.list_topics(topic, timeout=30).topics[topic]
    if found.error:
        raise KafkaException(found.error)
    starts = []
    for partition in found.partitions:
        last = stored.get(f"{topic}-{partition}")
        start = OFFSET_BEGINNING if last is None else last + 1
        starts.append(TopicPartition(topic, partition, start))
    consumer.assign(starts)
    while True:
        by_source = defaultdict(list)
        for message in consumer.consume(BATCH_EVENTS, timeout=0.05):
            if message.error():
                raise KafkaException(message.error())
            by_source[f"{topic}-{message.partition()}"].append(message)
        for source, messages in by_source.items():
            apply(client, source, messages, refused)


def main(brokers, topic, server, refused_path):
    settings = {"bootstrap.servers": brokers, "group.id": "gnnserve", "enable.auto.commit": False}
    # If Kafka has deleted events that the server has not applied, stop rather than skip them.
    consumer = Consumer(settings | {"auto.offset.reset": "error"})
    token = os.environ.get("GNNSERVE_WRITE_TOKEN")
    with Client(server, token=token) as client, Path(refused_path).open("a") as refused:
        while True:
            try:
                consume(client, consumer, topic, refused)
            except (UnavailableError, DeadlineExceededError, OverloadedError) as error:
                print(f"Waiting for the server: {error}", file=sys.stderr)
                time.sleep(1)
            except InvalidRequestError as error:
                # A change that was on its way when a consumer died has arrived after all.
                if error.reason != "OFFSET_OVERLAP":
                    raise


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
