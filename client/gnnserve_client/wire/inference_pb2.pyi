from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Direction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DIRECTION_UNSPECIFIED: _ClassVar[Direction]
    DIRECTION_IN: _ClassVar[Direction]
    DIRECTION_OUT: _ClassVar[Direction]
    DIRECTION_BOTH: _ClassVar[Direction]

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA_TYPE_UNSPECIFIED: _ClassVar[DataType]
    DATA_TYPE_FLOAT32: _ClassVar[DataType]
    DATA_TYPE_FLOAT64: _ClassVar[DataType]
    DATA_TYPE_INT64: _ClassVar[DataType]

class Activation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACTIVATION_UNSPECIFIED: _ClassVar[Activation]
    ACTIVATION_SOFTMAX: _ClassVar[Activation]
    ACTIVATION_SIGMOID: _ClassVar[Activation]

class IdKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ID_KIND_UNSPECIFIED: _ClassVar[IdKind]
    ID_KIND_INTEGER: _ClassVar[IdKind]
    ID_KIND_TEXT: _ClassVar[IdKind]
DIRECTION_UNSPECIFIED: Direction
DIRECTION_IN: Direction
DIRECTION_OUT: Direction
DIRECTION_BOTH: Direction
DATA_TYPE_UNSPECIFIED: DataType
DATA_TYPE_FLOAT32: DataType
DATA_TYPE_FLOAT64: DataType
DATA_TYPE_INT64: DataType
ACTIVATION_UNSPECIFIED: Activation
ACTIVATION_SOFTMAX: Activation
ACTIVATION_SIGMOID: Activation
ID_KIND_UNSPECIFIED: IdKind
ID_KIND_INTEGER: IdKind
ID_KIND_TEXT: IdKind

class PredictRequest(_message.Message):
    __slots__ = ("ids", "node_type", "allow_missing", "raw_outputs", "known_model_version", "assuming", "min_version", "model", "output")
    IDS_FIELD_NUMBER: _ClassVar[int]
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    ALLOW_MISSING_FIELD_NUMBER: _ClassVar[int]
    RAW_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    KNOWN_MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    ASSUMING_FIELD_NUMBER: _ClassVar[int]
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    ids: NodeIds
    node_type: str
    allow_missing: bool
    raw_outputs: bool
    known_model_version: str
    assuming: Change
    min_version: int
    model: str
    output: str
    def __init__(self, ids: _Optional[_Union[NodeIds, _Mapping]] = ..., node_type: _Optional[str] = ..., allow_missing: bool = ..., raw_outputs: bool = ..., known_model_version: _Optional[str] = ..., assuming: _Optional[_Union[Change, _Mapping]] = ..., min_version: _Optional[int] = ..., model: _Optional[str] = ..., output: _Optional[str] = ...) -> None: ...

class PredictResponse(_message.Message):
    __slots__ = ("outputs", "missing_positions", "graph_version", "model_version", "timing", "output_spec")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    MISSING_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SPEC_FIELD_NUMBER: _ClassVar[int]
    outputs: Tensor
    missing_positions: _containers.RepeatedScalarFieldContainer[int]
    graph_version: int
    model_version: str
    timing: Timing
    output_spec: OutputSpec
    def __init__(self, outputs: _Optional[_Union[Tensor, _Mapping]] = ..., missing_positions: _Optional[_Iterable[int]] = ..., graph_version: _Optional[int] = ..., model_version: _Optional[str] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., output_spec: _Optional[_Union[OutputSpec, _Mapping]] = ...) -> None: ...

class ScoreLinksRequest(_message.Message):
    __slots__ = ("sources", "targets", "edge_type", "allow_missing", "raw_outputs", "assuming", "min_version", "model", "attributes")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    EDGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    ALLOW_MISSING_FIELD_NUMBER: _ClassVar[int]
    RAW_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ASSUMING_FIELD_NUMBER: _ClassVar[int]
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    sources: NodeIds
    targets: NodeIds
    edge_type: EdgeTypeName
    allow_missing: bool
    raw_outputs: bool
    assuming: Change
    min_version: int
    model: str
    attributes: _containers.MessageMap[str, Tensor]
    def __init__(self, sources: _Optional[_Union[NodeIds, _Mapping]] = ..., targets: _Optional[_Union[NodeIds, _Mapping]] = ..., edge_type: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., allow_missing: bool = ..., raw_outputs: bool = ..., assuming: _Optional[_Union[Change, _Mapping]] = ..., min_version: _Optional[int] = ..., model: _Optional[str] = ..., attributes: _Optional[_Mapping[str, Tensor]] = ...) -> None: ...

class ScoreLinksResponse(_message.Message):
    __slots__ = ("scores", "missing_positions", "graph_version", "model_version", "timing")
    SCORES_FIELD_NUMBER: _ClassVar[int]
    MISSING_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    scores: Tensor
    missing_positions: _containers.RepeatedScalarFieldContainer[int]
    graph_version: int
    model_version: str
    timing: Timing
    def __init__(self, scores: _Optional[_Union[Tensor, _Mapping]] = ..., missing_positions: _Optional[_Iterable[int]] = ..., graph_version: _Optional[int] = ..., model_version: _Optional[str] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class TopLinksRequest(_message.Message):
    __slots__ = ("sources", "k", "edge_type", "candidates", "include_existing", "exclude_self", "raw_outputs", "assuming", "min_version", "model", "attributes", "exclude", "allow_missing")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    EDGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_EXISTING_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_SELF_FIELD_NUMBER: _ClassVar[int]
    RAW_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ASSUMING_FIELD_NUMBER: _ClassVar[int]
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_FIELD_NUMBER: _ClassVar[int]
    ALLOW_MISSING_FIELD_NUMBER: _ClassVar[int]
    sources: NodeIds
    k: int
    edge_type: EdgeTypeName
    candidates: NodeIds
    include_existing: bool
    exclude_self: bool
    raw_outputs: bool
    assuming: Change
    min_version: int
    model: str
    attributes: _containers.MessageMap[str, Tensor]
    exclude: NodeIds
    allow_missing: bool
    def __init__(self, sources: _Optional[_Union[NodeIds, _Mapping]] = ..., k: _Optional[int] = ..., edge_type: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., candidates: _Optional[_Union[NodeIds, _Mapping]] = ..., include_existing: bool = ..., exclude_self: bool = ..., raw_outputs: bool = ..., assuming: _Optional[_Union[Change, _Mapping]] = ..., min_version: _Optional[int] = ..., model: _Optional[str] = ..., attributes: _Optional[_Mapping[str, Tensor]] = ..., exclude: _Optional[_Union[NodeIds, _Mapping]] = ..., allow_missing: bool = ...) -> None: ...

class TopLinksResponse(_message.Message):
    __slots__ = ("ids", "counts", "scores", "graph_version", "model_version", "timing", "missing_positions")
    IDS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    MISSING_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    ids: NodeIds
    counts: _containers.RepeatedScalarFieldContainer[int]
    scores: Tensor
    graph_version: int
    model_version: str
    timing: Timing
    missing_positions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Union[NodeIds, _Mapping]] = ..., counts: _Optional[_Iterable[int]] = ..., scores: _Optional[_Union[Tensor, _Mapping]] = ..., graph_version: _Optional[int] = ..., model_version: _Optional[str] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., missing_positions: _Optional[_Iterable[int]] = ...) -> None: ...

class EdgeTypeName(_message.Message):
    __slots__ = ("source", "relation", "target")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    RELATION_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    source: str
    relation: str
    target: str
    def __init__(self, source: _Optional[str] = ..., relation: _Optional[str] = ..., target: _Optional[str] = ...) -> None: ...

class PredictManyRequest(_message.Message):
    __slots__ = ("queries", "assuming")
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    ASSUMING_FIELD_NUMBER: _ClassVar[int]
    queries: _containers.RepeatedCompositeFieldContainer[Query]
    assuming: Change
    def __init__(self, queries: _Optional[_Iterable[_Union[Query, _Mapping]]] = ..., assuming: _Optional[_Union[Change, _Mapping]] = ...) -> None: ...

class PredictManyResponse(_message.Message):
    __slots__ = ("outcomes",)
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    outcomes: _containers.RepeatedCompositeFieldContainer[Outcome]
    def __init__(self, outcomes: _Optional[_Iterable[_Union[Outcome, _Mapping]]] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("nodes", "links", "timeout_seconds", "request_id", "traceparent")
    NODES_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    nodes: PredictRequest
    links: ScoreLinksRequest
    timeout_seconds: float
    request_id: str
    traceparent: str
    def __init__(self, nodes: _Optional[_Union[PredictRequest, _Mapping]] = ..., links: _Optional[_Union[ScoreLinksRequest, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., request_id: _Optional[str] = ..., traceparent: _Optional[str] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("nodes", "failure", "links", "update")
    NODES_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    nodes: PredictResponse
    failure: Failure
    links: ScoreLinksResponse
    update: UpdateResponse
    def __init__(self, nodes: _Optional[_Union[PredictResponse, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., links: _Optional[_Union[ScoreLinksResponse, _Mapping]] = ..., update: _Optional[_Union[UpdateResponse, _Mapping]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "message", "reason", "details")
    class DetailsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    reason: str
    details: _containers.ScalarMap[str, str]
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., reason: _Optional[str] = ..., details: _Optional[_Mapping[str, str]] = ...) -> None: ...

class PredictAllRequest(_message.Message):
    __slots__ = ("node_type", "page_token", "raw_outputs", "ids_only", "min_version", "model", "output")
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    RAW_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    IDS_ONLY_FIELD_NUMBER: _ClassVar[int]
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    node_type: str
    page_token: str
    raw_outputs: bool
    ids_only: bool
    min_version: int
    model: str
    output: str
    def __init__(self, node_type: _Optional[str] = ..., page_token: _Optional[str] = ..., raw_outputs: bool = ..., ids_only: bool = ..., min_version: _Optional[int] = ..., model: _Optional[str] = ..., output: _Optional[str] = ...) -> None: ...

class PredictAllResponse(_message.Message):
    __slots__ = ("ids", "nodes", "next_page_token", "num_nodes", "graph_version")
    IDS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    NUM_NODES_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    ids: NodeIds
    nodes: PredictResponse
    next_page_token: str
    num_nodes: int
    graph_version: int
    def __init__(self, ids: _Optional[_Union[NodeIds, _Mapping]] = ..., nodes: _Optional[_Union[PredictResponse, _Mapping]] = ..., next_page_token: _Optional[str] = ..., num_nodes: _Optional[int] = ..., graph_version: _Optional[int] = ...) -> None: ...

class PredictEdgesRequest(_message.Message):
    __slots__ = ("keys", "edge_type", "allow_missing", "raw_outputs", "assuming", "min_version", "model", "output")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    EDGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    ALLOW_MISSING_FIELD_NUMBER: _ClassVar[int]
    RAW_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ASSUMING_FIELD_NUMBER: _ClassVar[int]
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    keys: NodeIds
    edge_type: EdgeTypeName
    allow_missing: bool
    raw_outputs: bool
    assuming: Change
    min_version: int
    model: str
    output: str
    def __init__(self, keys: _Optional[_Union[NodeIds, _Mapping]] = ..., edge_type: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., allow_missing: bool = ..., raw_outputs: bool = ..., assuming: _Optional[_Union[Change, _Mapping]] = ..., min_version: _Optional[int] = ..., model: _Optional[str] = ..., output: _Optional[str] = ...) -> None: ...

class PredictEdgesResponse(_message.Message):
    __slots__ = ("outputs", "missing_positions", "graph_version", "model_version", "timing", "output_spec")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    MISSING_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SPEC_FIELD_NUMBER: _ClassVar[int]
    outputs: Tensor
    missing_positions: _containers.RepeatedScalarFieldContainer[int]
    graph_version: int
    model_version: str
    timing: Timing
    output_spec: OutputSpec
    def __init__(self, outputs: _Optional[_Union[Tensor, _Mapping]] = ..., missing_positions: _Optional[_Iterable[int]] = ..., graph_version: _Optional[int] = ..., model_version: _Optional[str] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., output_spec: _Optional[_Union[OutputSpec, _Mapping]] = ...) -> None: ...

class CompareRequest(_message.Message):
    __slots__ = ("model", "other_model", "node_type", "output", "top", "raw_outputs", "min_version")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OTHER_MODEL_FIELD_NUMBER: _ClassVar[int]
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    RAW_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    model: str
    other_model: str
    node_type: str
    output: str
    top: int
    raw_outputs: bool
    min_version: int
    def __init__(self, model: _Optional[str] = ..., other_model: _Optional[str] = ..., node_type: _Optional[str] = ..., output: _Optional[str] = ..., top: _Optional[int] = ..., raw_outputs: bool = ..., min_version: _Optional[int] = ...) -> None: ...

class CompareResponse(_message.Message):
    __slots__ = ("num_nodes", "labels_changed", "max_difference", "moved", "graph_version", "model_version", "other_model_version", "timing")
    NUM_NODES_FIELD_NUMBER: _ClassVar[int]
    LABELS_CHANGED_FIELD_NUMBER: _ClassVar[int]
    MAX_DIFFERENCE_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    OTHER_MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    num_nodes: int
    labels_changed: int
    max_difference: float
    moved: _containers.RepeatedCompositeFieldContainer[Move]
    graph_version: int
    model_version: str
    other_model_version: str
    timing: Timing
    def __init__(self, num_nodes: _Optional[int] = ..., labels_changed: _Optional[int] = ..., max_difference: _Optional[float] = ..., moved: _Optional[_Iterable[_Union[Move, _Mapping]]] = ..., graph_version: _Optional[int] = ..., model_version: _Optional[str] = ..., other_model_version: _Optional[str] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class Move(_message.Message):
    __slots__ = ("id", "node_type", "difference", "label", "other_label")
    ID_FIELD_NUMBER: _ClassVar[int]
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCE_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    OTHER_LABEL_FIELD_NUMBER: _ClassVar[int]
    id: NodeIds
    node_type: str
    difference: float
    label: str
    other_label: str
    def __init__(self, id: _Optional[_Union[NodeIds, _Mapping]] = ..., node_type: _Optional[str] = ..., difference: _Optional[float] = ..., label: _Optional[str] = ..., other_label: _Optional[str] = ...) -> None: ...

class GetNodesRequest(_message.Message):
    __slots__ = ("ids", "node_type", "raw_outputs", "assuming", "min_version", "model")
    IDS_FIELD_NUMBER: _ClassVar[int]
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    RAW_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ASSUMING_FIELD_NUMBER: _ClassVar[int]
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ids: NodeIds
    node_type: str
    raw_outputs: bool
    assuming: Change
    min_version: int
    model: str
    def __init__(self, ids: _Optional[_Union[NodeIds, _Mapping]] = ..., node_type: _Optional[str] = ..., raw_outputs: bool = ..., assuming: _Optional[_Union[Change, _Mapping]] = ..., min_version: _Optional[int] = ..., model: _Optional[str] = ...) -> None: ...

class GetNodesResponse(_message.Message):
    __slots__ = ("attributes", "feature_names", "graph_version", "model_version", "timing")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    FEATURE_NAMES_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    attributes: _containers.MessageMap[str, Tensor]
    feature_names: _containers.RepeatedScalarFieldContainer[str]
    graph_version: int
    model_version: str
    timing: Timing
    def __init__(self, attributes: _Optional[_Mapping[str, Tensor]] = ..., feature_names: _Optional[_Iterable[str]] = ..., graph_version: _Optional[int] = ..., model_version: _Optional[str] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class GetEdgesRequest(_message.Message):
    __slots__ = ("id", "node_type", "edge_type", "direction", "limit", "page_token", "raw_outputs", "assuming", "min_version", "model")
    ID_FIELD_NUMBER: _ClassVar[int]
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    EDGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    DIRECTION_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    RAW_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ASSUMING_FIELD_NUMBER: _ClassVar[int]
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    id: NodeIds
    node_type: str
    edge_type: EdgeTypeName
    direction: Direction
    limit: int
    page_token: str
    raw_outputs: bool
    assuming: Change
    min_version: int
    model: str
    def __init__(self, id: _Optional[_Union[NodeIds, _Mapping]] = ..., node_type: _Optional[str] = ..., edge_type: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., direction: _Optional[_Union[Direction, str]] = ..., limit: _Optional[int] = ..., page_token: _Optional[str] = ..., raw_outputs: bool = ..., assuming: _Optional[_Union[Change, _Mapping]] = ..., min_version: _Optional[int] = ..., model: _Optional[str] = ...) -> None: ...

class GetEdgesResponse(_message.Message):
    __slots__ = ("edges", "num_edges", "next_page_token", "graph_version", "model_version", "timing")
    EDGES_FIELD_NUMBER: _ClassVar[int]
    NUM_EDGES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    edges: _containers.RepeatedCompositeFieldContainer[Edges]
    num_edges: int
    next_page_token: str
    graph_version: int
    model_version: str
    timing: Timing
    def __init__(self, edges: _Optional[_Iterable[_Union[Edges, _Mapping]]] = ..., num_edges: _Optional[int] = ..., next_page_token: _Optional[str] = ..., graph_version: _Optional[int] = ..., model_version: _Optional[str] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class Edges(_message.Message):
    __slots__ = ("edge_type", "sources", "targets", "keys", "keyed_positions", "attributes")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    EDGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    KEYED_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    edge_type: EdgeTypeName
    sources: NodeIds
    targets: NodeIds
    keys: NodeIds
    keyed_positions: _containers.RepeatedScalarFieldContainer[int]
    attributes: _containers.MessageMap[str, Tensor]
    def __init__(self, edge_type: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., sources: _Optional[_Union[NodeIds, _Mapping]] = ..., targets: _Optional[_Union[NodeIds, _Mapping]] = ..., keys: _Optional[_Union[NodeIds, _Mapping]] = ..., keyed_positions: _Optional[_Iterable[int]] = ..., attributes: _Optional[_Mapping[str, Tensor]] = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("id", "node_type", "target", "edge_type", "column", "top", "undirected", "raw_outputs", "assuming", "min_version", "model", "output", "attributes")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    EDGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    UNDIRECTED_FIELD_NUMBER: _ClassVar[int]
    RAW_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ASSUMING_FIELD_NUMBER: _ClassVar[int]
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    id: NodeIds
    node_type: str
    target: NodeIds
    edge_type: EdgeTypeName
    column: int
    top: int
    undirected: bool
    raw_outputs: bool
    assuming: Change
    min_version: int
    model: str
    output: str
    attributes: _containers.MessageMap[str, Tensor]
    def __init__(self, id: _Optional[_Union[NodeIds, _Mapping]] = ..., node_type: _Optional[str] = ..., target: _Optional[_Union[NodeIds, _Mapping]] = ..., edge_type: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., column: _Optional[int] = ..., top: _Optional[int] = ..., undirected: bool = ..., raw_outputs: bool = ..., assuming: _Optional[_Union[Change, _Mapping]] = ..., min_version: _Optional[int] = ..., model: _Optional[str] = ..., output: _Optional[str] = ..., attributes: _Optional[_Mapping[str, Tensor]] = ...) -> None: ...

class ExplainResponse(_message.Message):
    __slots__ = ("column", "output", "edges", "features", "tried_every_edge", "tried_every_feature", "graph_version", "model_version", "timing")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    TRIED_EVERY_EDGE_FIELD_NUMBER: _ClassVar[int]
    TRIED_EVERY_FEATURE_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    column: int
    output: float
    edges: _containers.RepeatedCompositeFieldContainer[EdgeEffect]
    features: _containers.RepeatedCompositeFieldContainer[FeatureEffect]
    tried_every_edge: bool
    tried_every_feature: bool
    graph_version: int
    model_version: str
    timing: Timing
    def __init__(self, column: _Optional[int] = ..., output: _Optional[float] = ..., edges: _Optional[_Iterable[_Union[EdgeEffect, _Mapping]]] = ..., features: _Optional[_Iterable[_Union[FeatureEffect, _Mapping]]] = ..., tried_every_edge: bool = ..., tried_every_feature: bool = ..., graph_version: _Optional[int] = ..., model_version: _Optional[str] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class EdgeEffect(_message.Message):
    __slots__ = ("edge", "without")
    EDGE_FIELD_NUMBER: _ClassVar[int]
    WITHOUT_FIELD_NUMBER: _ClassVar[int]
    edge: Edges
    without: float
    def __init__(self, edge: _Optional[_Union[Edges, _Mapping]] = ..., without: _Optional[float] = ...) -> None: ...

class FeatureEffect(_message.Message):
    __slots__ = ("id", "node_type", "attribute", "column", "name", "value", "mean", "without")
    ID_FIELD_NUMBER: _ClassVar[int]
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTE_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    WITHOUT_FIELD_NUMBER: _ClassVar[int]
    id: NodeIds
    node_type: str
    attribute: str
    column: int
    name: str
    value: float
    mean: float
    without: float
    def __init__(self, id: _Optional[_Union[NodeIds, _Mapping]] = ..., node_type: _Optional[str] = ..., attribute: _Optional[str] = ..., column: _Optional[int] = ..., name: _Optional[str] = ..., value: _Optional[float] = ..., mean: _Optional[float] = ..., without: _Optional[float] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("min_version", "model")
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    min_version: int
    model: str
    def __init__(self, min_version: _Optional[int] = ..., model: _Optional[str] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("server_version", "model_version", "graph_version", "device", "plan", "plan_reason", "hops", "fanout", "node_types", "edge_types", "limits", "link_types", "writable", "exactness", "compiled", "graph_attributes", "model", "models")
    SERVER_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    PLAN_REASON_FIELD_NUMBER: _ClassVar[int]
    HOPS_FIELD_NUMBER: _ClassVar[int]
    FANOUT_FIELD_NUMBER: _ClassVar[int]
    NODE_TYPES_FIELD_NUMBER: _ClassVar[int]
    EDGE_TYPES_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    LINK_TYPES_FIELD_NUMBER: _ClassVar[int]
    WRITABLE_FIELD_NUMBER: _ClassVar[int]
    EXACTNESS_FIELD_NUMBER: _ClassVar[int]
    COMPILED_FIELD_NUMBER: _ClassVar[int]
    GRAPH_ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    server_version: str
    model_version: str
    graph_version: int
    device: str
    plan: str
    plan_reason: str
    hops: int
    fanout: _containers.RepeatedScalarFieldContainer[int]
    node_types: _containers.RepeatedCompositeFieldContainer[NodeTypeSpec]
    edge_types: _containers.RepeatedCompositeFieldContainer[EdgeTypeSpec]
    limits: Limits
    link_types: _containers.RepeatedCompositeFieldContainer[LinkTypeSpec]
    writable: bool
    exactness: str
    compiled: bool
    graph_attributes: _containers.RepeatedCompositeFieldContainer[AttributeSpec]
    model: str
    models: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, server_version: _Optional[str] = ..., model_version: _Optional[str] = ..., graph_version: _Optional[int] = ..., device: _Optional[str] = ..., plan: _Optional[str] = ..., plan_reason: _Optional[str] = ..., hops: _Optional[int] = ..., fanout: _Optional[_Iterable[int]] = ..., node_types: _Optional[_Iterable[_Union[NodeTypeSpec, _Mapping]]] = ..., edge_types: _Optional[_Iterable[_Union[EdgeTypeSpec, _Mapping]]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., link_types: _Optional[_Iterable[_Union[LinkTypeSpec, _Mapping]]] = ..., writable: bool = ..., exactness: _Optional[str] = ..., compiled: bool = ..., graph_attributes: _Optional[_Iterable[_Union[AttributeSpec, _Mapping]]] = ..., model: _Optional[str] = ..., models: _Optional[_Iterable[str]] = ...) -> None: ...

class UpdateRequest(_message.Message):
    __slots__ = ("change", "request_id", "source", "offset", "first_offset")
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    FIRST_OFFSET_FIELD_NUMBER: _ClassVar[int]
    change: Change
    request_id: str
    source: str
    offset: int
    first_offset: int
    def __init__(self, change: _Optional[_Union[Change, _Mapping]] = ..., request_id: _Optional[str] = ..., source: _Optional[str] = ..., offset: _Optional[int] = ..., first_offset: _Optional[int] = ...) -> None: ...

class UpdateResponse(_message.Message):
    __slots__ = ("graph_version", "replicated", "repeated")
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    REPLICATED_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    graph_version: int
    replicated: bool
    repeated: bool
    def __init__(self, graph_version: _Optional[int] = ..., replicated: bool = ..., repeated: bool = ...) -> None: ...

class UpdateManyRequest(_message.Message):
    __slots__ = ("calls",)
    CALLS_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[UpdateCall]
    def __init__(self, calls: _Optional[_Iterable[_Union[UpdateCall, _Mapping]]] = ...) -> None: ...

class UpdateManyResponse(_message.Message):
    __slots__ = ("outcomes",)
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    outcomes: _containers.RepeatedCompositeFieldContainer[Outcome]
    def __init__(self, outcomes: _Optional[_Iterable[_Union[Outcome, _Mapping]]] = ...) -> None: ...

class UpdateCall(_message.Message):
    __slots__ = ("update", "timeout_seconds", "request_id", "traceparent")
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    update: UpdateRequest
    timeout_seconds: float
    request_id: str
    traceparent: str
    def __init__(self, update: _Optional[_Union[UpdateRequest, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., request_id: _Optional[str] = ..., traceparent: _Optional[str] = ...) -> None: ...

class OffsetsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OffsetsResponse(_message.Message):
    __slots__ = ("offsets",)
    class OffsetsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    offsets: _containers.ScalarMap[str, int]
    def __init__(self, offsets: _Optional[_Mapping[str, int]] = ...) -> None: ...

class ChangesRequest(_message.Message):
    __slots__ = ("since", "wait_seconds")
    SINCE_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    since: int
    wait_seconds: float
    def __init__(self, since: _Optional[int] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class ChangesResponse(_message.Message):
    __slots__ = ("changes",)
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    changes: _containers.RepeatedCompositeFieldContainer[Change]
    def __init__(self, changes: _Optional[_Iterable[_Union[Change, _Mapping]]] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("node_type", "above", "column", "token", "known_above", "wait_seconds", "min_version", "raw_outputs", "model", "output")
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    ABOVE_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    KNOWN_ABOVE_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    RAW_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    node_type: str
    above: float
    column: int
    token: str
    known_above: NodeIds
    wait_seconds: float
    min_version: int
    raw_outputs: bool
    model: str
    output: str
    def __init__(self, node_type: _Optional[str] = ..., above: _Optional[float] = ..., column: _Optional[int] = ..., token: _Optional[str] = ..., known_above: _Optional[_Union[NodeIds, _Mapping]] = ..., wait_seconds: _Optional[float] = ..., min_version: _Optional[int] = ..., raw_outputs: bool = ..., model: _Optional[str] = ..., output: _Optional[str] = ...) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("ids", "nodes", "token", "has_more", "replicated")
    IDS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    REPLICATED_FIELD_NUMBER: _ClassVar[int]
    ids: NodeIds
    nodes: PredictResponse
    token: str
    has_more: bool
    replicated: bool
    def __init__(self, ids: _Optional[_Union[NodeIds, _Mapping]] = ..., nodes: _Optional[_Union[PredictResponse, _Mapping]] = ..., token: _Optional[str] = ..., has_more: bool = ..., replicated: bool = ...) -> None: ...

class EraseRequest(_message.Message):
    __slots__ = ("node_type", "ids", "request_id")
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    node_type: str
    ids: NodeIds
    request_id: str
    def __init__(self, node_type: _Optional[str] = ..., ids: _Optional[_Union[NodeIds, _Mapping]] = ..., request_id: _Optional[str] = ...) -> None: ...

class EraseResponse(_message.Message):
    __slots__ = ("paths", "graph_version", "replicated")
    PATHS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    REPLICATED_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.RepeatedScalarFieldContainer[str]
    graph_version: int
    replicated: bool
    def __init__(self, paths: _Optional[_Iterable[str]] = ..., graph_version: _Optional[int] = ..., replicated: bool = ...) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class SnapshotResponse(_message.Message):
    __slots__ = ("path", "graph_version", "model_version")
    PATH_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    path: str
    graph_version: int
    model_version: str
    def __init__(self, path: _Optional[str] = ..., graph_version: _Optional[int] = ..., model_version: _Optional[str] = ...) -> None: ...

class ReloadRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class ReloadResponse(_message.Message):
    __slots__ = ("model_version", "graph_version")
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    model_version: str
    graph_version: int
    def __init__(self, model_version: _Optional[str] = ..., graph_version: _Optional[int] = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("steps",)
    STEPS_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    def __init__(self, steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("add_nodes", "set_features", "remove_nodes", "add_edges", "remove_edges", "remove_edges_by_key", "set_edge_features", "remove_edges_before", "add_to_features", "set_graph", "erase_nodes", "add_node_attribute", "add_edge_attribute", "add_graph_attribute")
    ADD_NODES_FIELD_NUMBER: _ClassVar[int]
    SET_FEATURES_FIELD_NUMBER: _ClassVar[int]
    REMOVE_NODES_FIELD_NUMBER: _ClassVar[int]
    ADD_EDGES_FIELD_NUMBER: _ClassVar[int]
    REMOVE_EDGES_FIELD_NUMBER: _ClassVar[int]
    REMOVE_EDGES_BY_KEY_FIELD_NUMBER: _ClassVar[int]
    SET_EDGE_FEATURES_FIELD_NUMBER: _ClassVar[int]
    REMOVE_EDGES_BEFORE_FIELD_NUMBER: _ClassVar[int]
    ADD_TO_FEATURES_FIELD_NUMBER: _ClassVar[int]
    SET_GRAPH_FIELD_NUMBER: _ClassVar[int]
    ERASE_NODES_FIELD_NUMBER: _ClassVar[int]
    ADD_NODE_ATTRIBUTE_FIELD_NUMBER: _ClassVar[int]
    ADD_EDGE_ATTRIBUTE_FIELD_NUMBER: _ClassVar[int]
    ADD_GRAPH_ATTRIBUTE_FIELD_NUMBER: _ClassVar[int]
    add_nodes: AddNodes
    set_features: SetFeatures
    remove_nodes: RemoveNodes
    add_edges: AddEdges
    remove_edges: RemoveEdges
    remove_edges_by_key: RemoveEdgesByKey
    set_edge_features: SetEdgeFeatures
    remove_edges_before: RemoveEdgesBefore
    add_to_features: AddToFeatures
    set_graph: SetGraph
    erase_nodes: EraseNodes
    add_node_attribute: AddNodeAttribute
    add_edge_attribute: AddEdgeAttribute
    add_graph_attribute: AddGraphAttribute
    def __init__(self, add_nodes: _Optional[_Union[AddNodes, _Mapping]] = ..., set_features: _Optional[_Union[SetFeatures, _Mapping]] = ..., remove_nodes: _Optional[_Union[RemoveNodes, _Mapping]] = ..., add_edges: _Optional[_Union[AddEdges, _Mapping]] = ..., remove_edges: _Optional[_Union[RemoveEdges, _Mapping]] = ..., remove_edges_by_key: _Optional[_Union[RemoveEdgesByKey, _Mapping]] = ..., set_edge_features: _Optional[_Union[SetEdgeFeatures, _Mapping]] = ..., remove_edges_before: _Optional[_Union[RemoveEdgesBefore, _Mapping]] = ..., add_to_features: _Optional[_Union[AddToFeatures, _Mapping]] = ..., set_graph: _Optional[_Union[SetGraph, _Mapping]] = ..., erase_nodes: _Optional[_Union[EraseNodes, _Mapping]] = ..., add_node_attribute: _Optional[_Union[AddNodeAttribute, _Mapping]] = ..., add_edge_attribute: _Optional[_Union[AddEdgeAttribute, _Mapping]] = ..., add_graph_attribute: _Optional[_Union[AddGraphAttribute, _Mapping]] = ...) -> None: ...

class AddNodes(_message.Message):
    __slots__ = ("node_type", "ids", "attributes", "exist_ok", "from_log")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    EXIST_OK_FIELD_NUMBER: _ClassVar[int]
    FROM_LOG_FIELD_NUMBER: _ClassVar[int]
    node_type: str
    ids: NodeIds
    attributes: _containers.MessageMap[str, Tensor]
    exist_ok: bool
    from_log: bool
    def __init__(self, node_type: _Optional[str] = ..., ids: _Optional[_Union[NodeIds, _Mapping]] = ..., attributes: _Optional[_Mapping[str, Tensor]] = ..., exist_ok: bool = ..., from_log: bool = ...) -> None: ...

class SetFeatures(_message.Message):
    __slots__ = ("node_type", "ids", "attributes", "from_log")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    FROM_LOG_FIELD_NUMBER: _ClassVar[int]
    node_type: str
    ids: NodeIds
    attributes: _containers.MessageMap[str, Tensor]
    from_log: bool
    def __init__(self, node_type: _Optional[str] = ..., ids: _Optional[_Union[NodeIds, _Mapping]] = ..., attributes: _Optional[_Mapping[str, Tensor]] = ..., from_log: bool = ...) -> None: ...

class AddToFeatures(_message.Message):
    __slots__ = ("node_type", "ids", "attributes")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    node_type: str
    ids: NodeIds
    attributes: _containers.MessageMap[str, Tensor]
    def __init__(self, node_type: _Optional[str] = ..., ids: _Optional[_Union[NodeIds, _Mapping]] = ..., attributes: _Optional[_Mapping[str, Tensor]] = ...) -> None: ...

class RemoveNodes(_message.Message):
    __slots__ = ("node_type", "ids")
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    node_type: str
    ids: NodeIds
    def __init__(self, node_type: _Optional[str] = ..., ids: _Optional[_Union[NodeIds, _Mapping]] = ...) -> None: ...

class EraseNodes(_message.Message):
    __slots__ = ("node_type", "digests")
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    node_type: str
    digests: NodeIds
    def __init__(self, node_type: _Optional[str] = ..., digests: _Optional[_Union[NodeIds, _Mapping]] = ...) -> None: ...

class AddEdges(_message.Message):
    __slots__ = ("edge_type", "sources", "targets", "attributes", "undirected", "keys", "from_log")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    EDGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    UNDIRECTED_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    FROM_LOG_FIELD_NUMBER: _ClassVar[int]
    edge_type: EdgeTypeName
    sources: NodeIds
    targets: NodeIds
    attributes: _containers.MessageMap[str, Tensor]
    undirected: bool
    keys: NodeIds
    from_log: bool
    def __init__(self, edge_type: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., sources: _Optional[_Union[NodeIds, _Mapping]] = ..., targets: _Optional[_Union[NodeIds, _Mapping]] = ..., attributes: _Optional[_Mapping[str, Tensor]] = ..., undirected: bool = ..., keys: _Optional[_Union[NodeIds, _Mapping]] = ..., from_log: bool = ...) -> None: ...

class RemoveEdges(_message.Message):
    __slots__ = ("edge_type", "sources", "targets", "undirected", "missing_ok")
    EDGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    UNDIRECTED_FIELD_NUMBER: _ClassVar[int]
    MISSING_OK_FIELD_NUMBER: _ClassVar[int]
    edge_type: EdgeTypeName
    sources: NodeIds
    targets: NodeIds
    undirected: bool
    missing_ok: bool
    def __init__(self, edge_type: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., sources: _Optional[_Union[NodeIds, _Mapping]] = ..., targets: _Optional[_Union[NodeIds, _Mapping]] = ..., undirected: bool = ..., missing_ok: bool = ...) -> None: ...

class RemoveEdgesByKey(_message.Message):
    __slots__ = ("edge_type", "keys", "missing_ok", "undirected")
    EDGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    MISSING_OK_FIELD_NUMBER: _ClassVar[int]
    UNDIRECTED_FIELD_NUMBER: _ClassVar[int]
    edge_type: EdgeTypeName
    keys: NodeIds
    missing_ok: bool
    undirected: bool
    def __init__(self, edge_type: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., keys: _Optional[_Union[NodeIds, _Mapping]] = ..., missing_ok: bool = ..., undirected: bool = ...) -> None: ...

class SetEdgeFeatures(_message.Message):
    __slots__ = ("edge_type", "keys", "attributes", "missing_ok", "undirected")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    EDGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    MISSING_OK_FIELD_NUMBER: _ClassVar[int]
    UNDIRECTED_FIELD_NUMBER: _ClassVar[int]
    edge_type: EdgeTypeName
    keys: NodeIds
    attributes: _containers.MessageMap[str, Tensor]
    missing_ok: bool
    undirected: bool
    def __init__(self, edge_type: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., keys: _Optional[_Union[NodeIds, _Mapping]] = ..., attributes: _Optional[_Mapping[str, Tensor]] = ..., missing_ok: bool = ..., undirected: bool = ...) -> None: ...

class RemoveEdgesBefore(_message.Message):
    __slots__ = ("edge_type", "attributes", "undirected")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    EDGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    UNDIRECTED_FIELD_NUMBER: _ClassVar[int]
    edge_type: EdgeTypeName
    attributes: _containers.MessageMap[str, Tensor]
    undirected: bool
    def __init__(self, edge_type: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., attributes: _Optional[_Mapping[str, Tensor]] = ..., undirected: bool = ...) -> None: ...

class SetGraph(_message.Message):
    __slots__ = ("attributes",)
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    attributes: _containers.MessageMap[str, Tensor]
    def __init__(self, attributes: _Optional[_Mapping[str, Tensor]] = ...) -> None: ...

class AddNodeAttribute(_message.Message):
    __slots__ = ("node_type", "ids", "attributes", "declaration")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    DECLARATION_FIELD_NUMBER: _ClassVar[int]
    node_type: str
    ids: NodeIds
    attributes: _containers.MessageMap[str, Tensor]
    declaration: Declaration
    def __init__(self, node_type: _Optional[str] = ..., ids: _Optional[_Union[NodeIds, _Mapping]] = ..., attributes: _Optional[_Mapping[str, Tensor]] = ..., declaration: _Optional[_Union[Declaration, _Mapping]] = ...) -> None: ...

class AddEdgeAttribute(_message.Message):
    __slots__ = ("edge_type", "sources", "targets", "attributes", "declaration")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    EDGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    DECLARATION_FIELD_NUMBER: _ClassVar[int]
    edge_type: EdgeTypeName
    sources: NodeIds
    targets: NodeIds
    attributes: _containers.MessageMap[str, Tensor]
    declaration: Declaration
    def __init__(self, edge_type: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., sources: _Optional[_Union[NodeIds, _Mapping]] = ..., targets: _Optional[_Union[NodeIds, _Mapping]] = ..., attributes: _Optional[_Mapping[str, Tensor]] = ..., declaration: _Optional[_Union[Declaration, _Mapping]] = ...) -> None: ...

class AddGraphAttribute(_message.Message):
    __slots__ = ("attributes", "declaration")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    DECLARATION_FIELD_NUMBER: _ClassVar[int]
    attributes: _containers.MessageMap[str, Tensor]
    declaration: Declaration
    def __init__(self, attributes: _Optional[_Mapping[str, Tensor]] = ..., declaration: _Optional[_Union[Declaration, _Mapping]] = ...) -> None: ...

class Declaration(_message.Message):
    __slots__ = ("dtype", "default")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    default: Tensor
    def __init__(self, dtype: _Optional[str] = ..., default: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class NodeIds(_message.Message):
    __slots__ = ("integers", "texts", "raw_integers")
    INTEGERS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    RAW_INTEGERS_FIELD_NUMBER: _ClassVar[int]
    integers: _containers.RepeatedScalarFieldContainer[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    raw_integers: bytes
    def __init__(self, integers: _Optional[_Iterable[int]] = ..., texts: _Optional[_Iterable[str]] = ..., raw_integers: _Optional[bytes] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "raw", "values")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    dtype: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    raw: bytes
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., raw: _Optional[bytes] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("total_seconds", "lookup_seconds", "queue_seconds", "sample_seconds", "gather_seconds", "forward_seconds", "score_seconds")
    TOTAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GATHER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FORWARD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SCORE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    total_seconds: float
    lookup_seconds: float
    queue_seconds: float
    sample_seconds: float
    gather_seconds: float
    forward_seconds: float
    score_seconds: float
    def __init__(self, total_seconds: _Optional[float] = ..., lookup_seconds: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., sample_seconds: _Optional[float] = ..., gather_seconds: _Optional[float] = ..., forward_seconds: _Optional[float] = ..., score_seconds: _Optional[float] = ...) -> None: ...

class OutputSpec(_message.Message):
    __slots__ = ("shape", "classes", "activation", "dtype", "probabilities", "name")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    classes: _containers.RepeatedScalarFieldContainer[str]
    activation: Activation
    dtype: DataType
    probabilities: bool
    name: str
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., classes: _Optional[_Iterable[str]] = ..., activation: _Optional[_Union[Activation, str]] = ..., dtype: _Optional[_Union[DataType, str]] = ..., probabilities: bool = ..., name: _Optional[str] = ...) -> None: ...

class NodeTypeSpec(_message.Message):
    __slots__ = ("name", "num_nodes", "id_kind", "attributes", "output", "accepts", "transformed", "outputs")
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUM_NODES_FIELD_NUMBER: _ClassVar[int]
    ID_KIND_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    ACCEPTS_FIELD_NUMBER: _ClassVar[int]
    TRANSFORMED_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    num_nodes: int
    id_kind: IdKind
    attributes: _containers.RepeatedCompositeFieldContainer[AttributeSpec]
    output: OutputSpec
    accepts: _containers.RepeatedScalarFieldContainer[str]
    transformed: bool
    outputs: _containers.RepeatedCompositeFieldContainer[OutputSpec]
    def __init__(self, name: _Optional[str] = ..., num_nodes: _Optional[int] = ..., id_kind: _Optional[_Union[IdKind, str]] = ..., attributes: _Optional[_Iterable[_Union[AttributeSpec, _Mapping]]] = ..., output: _Optional[_Union[OutputSpec, _Mapping]] = ..., accepts: _Optional[_Iterable[str]] = ..., transformed: bool = ..., outputs: _Optional[_Iterable[_Union[OutputSpec, _Mapping]]] = ...) -> None: ...

class EdgeTypeSpec(_message.Message):
    __slots__ = ("source", "relation", "target", "num_edges", "attributes", "accepts", "reverse", "key_kind", "outputs")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    RELATION_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    NUM_EDGES_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    ACCEPTS_FIELD_NUMBER: _ClassVar[int]
    REVERSE_FIELD_NUMBER: _ClassVar[int]
    KEY_KIND_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    source: str
    relation: str
    target: str
    num_edges: int
    attributes: _containers.RepeatedCompositeFieldContainer[AttributeSpec]
    accepts: _containers.RepeatedScalarFieldContainer[str]
    reverse: EdgeTypeName
    key_kind: IdKind
    outputs: _containers.RepeatedCompositeFieldContainer[OutputSpec]
    def __init__(self, source: _Optional[str] = ..., relation: _Optional[str] = ..., target: _Optional[str] = ..., num_edges: _Optional[int] = ..., attributes: _Optional[_Iterable[_Union[AttributeSpec, _Mapping]]] = ..., accepts: _Optional[_Iterable[str]] = ..., reverse: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., key_kind: _Optional[_Union[IdKind, str]] = ..., outputs: _Optional[_Iterable[_Union[OutputSpec, _Mapping]]] = ...) -> None: ...

class LinkTypeSpec(_message.Message):
    __slots__ = ("edge_type", "decoder", "shape", "attributes")
    EDGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    DECODER_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    edge_type: EdgeTypeName
    decoder: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    attributes: _containers.RepeatedCompositeFieldContainer[AttributeSpec]
    def __init__(self, edge_type: _Optional[_Union[EdgeTypeName, _Mapping]] = ..., decoder: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., attributes: _Optional[_Iterable[_Union[AttributeSpec, _Mapping]]] = ...) -> None: ...

class AttributeSpec(_message.Message):
    __slots__ = ("name", "dtype", "shape", "optional")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    optional: bool
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., optional: bool = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_ids_per_call", "max_message_bytes", "max_queue_nodes")
    MAX_IDS_PER_CALL_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_NODES_FIELD_NUMBER: _ClassVar[int]
    max_ids_per_call: int
    max_message_bytes: int
    max_queue_nodes: int
    def __init__(self, max_ids_per_call: _Optional[int] = ..., max_message_bytes: _Optional[int] = ..., max_queue_nodes: _Optional[int] = ...) -> None: ...
