"""This module says what follows from the kinds of a program's tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_

from gnnserve.analysis.proof import python_reads
from gnnserve.analysis.proof.capture import capture
from gnnserve.analysis.proof.dependence import Dependence
from gnnserve.analysis.proof.interpreter import Interpreter
from gnnserve.analysis.proof.kinds import (
    USES_POSITION,
    Finding,
    Global,
    Kind,
    RowTensor,
    Unknown,
)
from gnnserve.analysis.proof.program import CallId, Operation, Program
from gnnserve.errors import summary
from gnnserve.graph.store import Direction, Graph
from gnnserve.model.runner import Model
from gnnserve.model.sparse import SPARSE_TENSOR
from gnnserve.sampling.sampler import ReceptiveField


@dataclass(frozen=True)
class Proof:
    """A `Proof` holds what a model's program shows about its locality. There are three outcomes:

    - There is an `obstacle`: an answer can depend on the whole graph.
    - There is a `doubt`: the proof could not follow some operation, so the probe must decide.
    - There is neither, and the proof *holds*: no answer depends on more than `dependence` says.

    Attributes:
        has_branch: This is True if another graph could make the model run other operations.
        hop_outside_propagate: This is the first hop that is not made inside `propagate`, if there
            is one.
        has_empty_selection: This is True if a mask picked no row in the recorded run.
        call_results: This holds the kind of each tensor that a layer or a propagation returned.
        results: This holds the kinds of each operation's results.
    """

    program: Program
    obstacle: Finding | str | None = None
    doubt: Finding | str | None = None
    has_branch: bool = False
    dependence: Dependence = Dependence()
    hop_outside_propagate: Finding | None = None
    has_empty_selection: bool = False
    call_results: Sequence[tuple[CallId, Kind]] = ()
    results: Mapping[Operation, list[Kind]] = field(default_factory=dict)

    @property
    def holds(self) -> bool:
        return not self.obstacle and not self.doubt

    def rules_out_keeping(self, depths: Mapping[CallId, int], field: ReceptiveField) -> bool:
        """Return whether the layered plan could be wrong if it kept the results of some calls.

        `depths` gives the depth of each such call. The plan marks a kept row as stale if a change
        lies within that many hops. It computes each row, and each output, from one hop alone.
        """
        if not self.holds:
            return False  # Only the probe can tell.
        for call, kind in self.call_results:
            if call in depths:
                within_depth = replace(field, hops=depths[call])
                if not _dependence_of(kind).lies_within(within_depth):
                    return True
        stepwise = Interpreter(self.program, kept=depths).run()
        computed = [kind for call, kind in stepwise.call_results if call in depths]
        one_hop = replace(field, hops=min(field.hops, 1))
        return not _dependence_of(*computed, *stepwise.outputs.values()).lies_within(one_hop)

    def calls_that_read_degrees(self, *, of_layers: bool) -> set[int]:
        """Return the numbers of the calls that count the edges of their outermost nodes.

        The calls are those of layers, or else those of `propagate`.
        """
        if not self.holds:
            return set()
        calls = {call for call, _ in self.call_results if call.is_layer == of_layers}
        followed = self.dependence.followed or Direction.IN
        found = set()
        for call, kind in Interpreter(self.program, alone=calls).run().call_results:
            own = _dependence_of(kind)
            without_degrees = ReceptiveField(max(own.layer_outputs, 1), followed)
            if call in calls and not own.lies_within(without_degrees):
                found.add(call.number)
        return found

    def count_hops_outside_propagate(self) -> tuple[int, int]:
        """Count the hops that the model makes outside `propagate`, with plain tensor operations.

        Return the number that carry a layer's output, and the number that carry input features.
        """
        if not self.holds:
            return 0, 0
        propagations = {call for call, _ in self.call_results if not call.is_layer}
        stepwise = Interpreter(self.program, kept=propagations).run()
        at_outputs = _dependence_of(*stepwise.outputs.values())
        of_layer_outputs = max(at_outputs.layer_outputs, 0)
        of_features = max(at_outputs.features, 0)
        for call, kind in stepwise.call_results:
            if call in propagations:
                # A propagation makes one hop itself.
                of_layer_outputs += max(_dependence_of(kind).layer_outputs - 1, 0)
                of_features += max(_dependence_of(kind).features - 1, 0)
        return of_layer_outputs, of_features


def prove(model: Model, graph: Graph, other_graph: Graph) -> Proof:
    """Record the model on two small graphs, and return what its operations show.

    The graphs must differ in their numbers of nodes and of edges, for every type.
    """
    try:
        program = capture(model, graph)
        if model.signature.sparse_layout.startswith(SPARSE_TENSOR):
            return Proof(program, doubt="the proof cannot see into a torch_sparse.SparseTensor")
        program.compare_with(capture(model, other_graph))
        return _verdict_on(program)
    except Exception as error:
        return Proof(Program({}), doubt=f"its run cannot be analysed ({summary(error)})")


def _verdict_on(program: Program) -> Proof:
    interpreter = Interpreter(program).run()
    outputs = interpreter.outputs
    doubts = list(python_reads.doubts(interpreter.reads))
    doubts += [kind.finding for kind in outputs.values() if isinstance(kind, Unknown)]
    branches = list(python_reads.branches(interpreter.reads, program))
    if program.departure and not doubts:
        what = "is run on some graphs and not on others"
        branches.append(Finding(program.departure.function, program.departure.site, what))

    obstacles: list[Finding | str] = [
        kind.finding for kind in outputs.values() if isinstance(kind, Global)
    ]
    obstacles += branches
    if not all(_is_by_node(kind, node_type) for node_type, kind in outputs.items()):
        obstacles.append(f"its output {USES_POSITION}")
    return Proof(
        program,
        obstacle=obstacles[0] if obstacles else None,
        doubt=doubts[0] if doubts else None,
        has_branch=bool(branches),
        dependence=_dependence_of(*outputs.values()),
        hop_outside_propagate=interpreter.hop_outside_propagate,
        has_empty_selection=interpreter.has_empty_selection,
        call_results=interpreter.call_results,
        results=interpreter.results,
    )


def _is_by_node(kind: Kind, node_type: str) -> bool:
    """Return whether an output may hold each node's own value in that node's row."""
    if not isinstance(kind, RowTensor):
        return isinstance(kind, Unknown)
    first, *others = kind.segments
    is_in_order = not others and first.selected is None and kind.merged == (1, 1)
    return (
        kind.axis == 0 and is_in_order and not first.ends and first.store_key in (None, node_type)
    )


def _dependence_of(*kinds: Kind) -> Dependence:
    """Return all that the rows of some per-node tensors depend on."""
    segments = [
        segment for kind in kinds if isinstance(kind, RowTensor) for segment in kind.segments
    ]
    return reduce(or_, (segment.own for segment in segments), Dependence())
