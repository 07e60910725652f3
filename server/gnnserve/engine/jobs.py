"""This module defines the two kinds of work for the engine thread: `StaleRows` and `Task`."""

import asyncio
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from gnnserve.engine.executor import Executor
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings

T = TypeVar("T")

# Long work is written as a generator, and the work between two yields is a *slice*. After each
# slice, other calls may run and the work's deadline is checked.
Slices: TypeAlias = Generator[None, None, T]

_SLICE_SECONDS = 0.005


class Read(NamedTuple):
    """A `Read` holds one query's view of the graph, its deadline and its timings.

    The deadline is a time on the `time.monotonic` clock.
    """

    view: GraphView
    deadline: float
    timings: Timings


@dataclass(eq=False)
class Waiter:
    """A `Waiter` stands for a caller whose work is queued for the engine thread.

    The engine thread may write to the waiter's fields until `done` is set.

    Attributes:
        started_at: This says when the engine thread began the first batch that held any of this
            caller's work.
        batches: These are the timings of each batch that held any of this caller's work.
    """

    done: asyncio.Future[Any] = field(init=False)
    queued_at: float = field(init=False, default_factory=time.monotonic)
    started_at: float | None = field(init=False, default=None)
    batches: list[Timings] = field(init=False, default_factory=list)
    _errors: list[Exception] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.done = asyncio.get_running_loop().create_future()

    def end(self, outcome: Any) -> None:
        """Wake the caller with a result or an exception. Call this on the event loop."""
        if isinstance(outcome, Exception):
            self._errors.append(outcome)
            outcome = None
        resolve(self.done, outcome)

    async def result(self) -> Any:
        """Wait for the outcome, and return or raise it.

        An error's traceback refers to this waiter. If the waiter also kept the error, the two would
        form a reference cycle, which would keep the view and the model in memory. So the error is
        stored in a list and not in the future, and it leaves the list as it is raised.
        """
        result = await self.done
        if self._errors:
            raise self._errors.pop()
        return result


@dataclass(eq=False)
class StaleRows(Waiter):
    """`StaleRows` are the rows that one query needs computed.

    They share batches with the rows of other queries on the same view.

    The output of `rows[i]` is written to `outputs[positions[i]]`.
    """

    executor: Executor
    view: GraphView
    node_type: str
    rows: Indices
    outputs: Array
    positions: Indices


@dataclass(eq=False)
class Task(Waiter):
    """A `Task` is work that runs in slices, such as a ranking. It is requeued after each slice."""

    slices: Slices[Any]
    timings: Timings


def in_one_slice(work: Callable[[], T]) -> Slices[T]:
    yield from ()
    return work()


class SliceClock:
    """A `SliceClock` runs out a few milliseconds after it is made, when a slice should end."""

    def __init__(self) -> None:
        self._ends_at = time.monotonic() + _SLICE_SECONDS

    def has_run_out(self) -> bool:
        return time.monotonic() >= self._ends_at


def in_timed_slices(steps: Iterable[None]) -> Slices[None]:
    """Run many small steps, and yield only every few milliseconds."""
    clock = SliceClock()
    for _ in steps:
        if clock.has_run_out():
            yield
            clock = SliceClock()


def resolve(done: asyncio.Future[Any], outcome: Any) -> None:
    """Give a future its result or its exception, unless the future was cancelled.

    Call this on the event loop that the future belongs to.
    """
    if done.done():
        return
    if isinstance(outcome, Exception):
        done.set_exception(outcome)
    else:
        done.set_result(outcome)
