"""Bounded waits, loops and commands. The benchmarks use these too, so they need no pytest."""

import itertools
import socket
import subprocess
import time
from contextlib import ExitStack

PATIENCE_SECONDS = 120


def wait_until(condition):
    """For what announces itself by no event, such as a metric's value."""
    tries = rounds()
    while not (result := condition()):
        next(tries)
        time.sleep(0.01)
    return result


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def run(*command, timeout=PATIENCE_SECONDS, **options):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options
    )


def rounds(seconds=PATIENCE_SECONDS, pause=0):
    """Count for a loop that should end by itself, and fail the loop if it has not in time."""
    deadline = time.monotonic() + seconds
    for number in itertools.count():
        assert time.monotonic() < deadline, "the loop never ended"
        yield number
        time.sleep(pause)


def until(event, seconds=PATIENCE_SECONDS):
    """Count for a loop that goes on until an event, and fail the loop if that does not come."""
    return itertools.takewhile(lambda _: not event.is_set(), rounds(seconds))
