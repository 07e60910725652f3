"""This module describes a model in service and its limits, as protobuf messages."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from gnnserve.engine.served_model import ServedModel
from gnnserve.errors import RequestError
from gnnserve.explaining.means import ColumnMeans
from gnnserve.frontend.drift import Distributions
from gnnserve.model.heads import Head
from gnnserve.sizes import MIB
from gnnserve_client.wire import ENVELOPE_BYTES, pb
from gnnserve_client.wire.labels import ClassReader
from gnnserve_client.wire.reasons import Reason
from gnnserve_client.wire.tensors import DATA_TYPES

_ACTIVATIONS = {"softmax": pb.ACTIVATION_SOFTMAX, "sigmoid": pb.ACTIVATION_SIGMOID}

# A response lists the position of each id that was not found. One such position takes at most this
# many bytes.
_MISSING_POSITION_BYTES = 5

_PAGE_NODES = 8192
_PAGE_BYTES = 2 * MIB


class IdLimit(NamedTuple):
    """An `IdLimit` holds the most ids that one call may have, and the flag that sets that limit."""

    num_ids: int
    setting: str


class ModelMetadata:
    """`ModelMetadata` holds a served model, with its output descriptions and its limits.

    These are worked out once for each model, so that no call has to do so.

    Attributes:
        envelope_bytes: This is the most bytes that a response needs besides its outputs.
        id_limits: This holds the limit on the ids in one call. The key is True for a call whose
            outputs are sent as raw bytes, and False for any other.
    """

    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.model_version = model.servable.model_version
        self.column_means = ColumnMeans()
        self.output_specs = {
            head: pb.OutputSpec(
                name=head.name,
                shape=head.shape,
                classes=labelling.classes,
                activation=_ACTIVATIONS[labelling.activation],
                probabilities=bool(labelling.probabilities),
                dtype=DATA_TYPES[model.caches[head.node_type].dtype],
            )
            for head, labelling in model.servable.labellings.items()
        }
        self.readers = {head: ClassReader.of(spec) for head, spec in self.output_specs.items()}
        score_shapes = {link.edge_type: shape for link, shape in model.score_shapes.items()}
        self.distributions = Distributions(self.readers, score_shapes)
        largest_spec_bytes = max(spec.ByteSize() for spec in self.output_specs.values())
        self.envelope_bytes = ENVELOPE_BYTES + largest_spec_bytes
        self.id_limits = {raw: self._id_limit(raw) for raw in (True, False)}

    def require_within_limit(self, count: int, *, raw: bool, what: str = "ids") -> None:
        limit, setting = self.id_limits[raw]
        if count > limit:
            message = f"the request has {count:,} {what}, and {setting} allows {limit:,} a call"
            raise RequestError(message, Reason.OVER_LIMIT)

    def page_limits(self, head: Head, *, raw: bool) -> tuple[int, int]:
        """Return the most nodes that a page may have, and the most bytes that their ids may take.

        A page must fit in one message. The outputs may use half of the limit on a call, and the
        ids may use half of --max-message-size.
        """
        max_outputs = self.id_limits[raw].num_ids // 2
        row_bytes = max(self.model.caches[head.node_type].row_bytes, 1)
        count = max(1, min(max_outputs, _PAGE_NODES, _PAGE_BYTES // row_bytes))
        return count, self.model.config.max_message_size // 2 - ENVELOPE_BYTES

    def _id_limit(self, raw: bool) -> IdLimit:
        """Work out the most ids that one call may have.

        The same limit applies to all node types and links, so it allows for the widest output that
        any of them has.
        """
        config = self.model.config
        caches = list(self.model.caches.values())
        shapes = [*(head.shape for head in self.output_specs), *self.model.score_shapes.values()]
        value_bytes = caches[0].dtype.itemsize if raw else 8
        row_bytes = value_bytes * max(map(math.prod, shapes)) + _MISSING_POSITION_BYTES
        room = max(config.max_message_size - self.envelope_bytes, 0)
        return min(
            IdLimit(config.max_ids_per_call, "--max-ids-per-call"),
            IdLimit(config.max_queue_nodes, "--max-queue-nodes"),
            IdLimit(room // row_bytes, "--max-message-size"),
        )


# These are the models in service, by name. A reload makes a new dict, and never changes an old one.
Models: TypeAlias = Mapping[str, ModelMetadata]
