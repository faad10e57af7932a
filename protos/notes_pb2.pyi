from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Notes(_message.Message):
    __slots__ = ("stacks", "sites", "specs", "texts", "rows", "settings", "values", "capsules", "graphs", "gaps", "failures", "end")
    class RowsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    STACKS_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    SPECS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    CAPSULES_FIELD_NUMBER: _ClassVar[int]
    GRAPHS_FIELD_NUMBER: _ClassVar[int]
    GAPS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    stacks: _containers.RepeatedCompositeFieldContainer[Stack]
    sites: _containers.RepeatedCompositeFieldContainer[Site]
    specs: _containers.RepeatedCompositeFieldContainer[Spec]
    texts: _containers.RepeatedCompositeFieldContainer[Text]
    rows: _containers.ScalarMap[str, bytes]
    settings: _containers.ScalarMap[str, str]
    values: _containers.RepeatedCompositeFieldContainer[KeptValue]
    capsules: _containers.RepeatedCompositeFieldContainer[Capsule]
    graphs: _containers.RepeatedCompositeFieldContainer[Graph]
    gaps: _containers.RepeatedCompositeFieldContainer[Gap]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    end: End
    def __init__(self, stacks: _Optional[_Iterable[_Union[Stack, _Mapping]]] = ..., sites: _Optional[_Iterable[_Union[Site, _Mapping]]] = ..., specs: _Optional[_Iterable[_Union[Spec, _Mapping]]] = ..., texts: _Optional[_Iterable[_Union[Text, _Mapping]]] = ..., rows: _Optional[_Mapping[str, bytes]] = ..., settings: _Optional[_Mapping[str, str]] = ..., values: _Optional[_Iterable[_Union[KeptValue, _Mapping]]] = ..., capsules: _Optional[_Iterable[_Union[Capsule, _Mapping]]] = ..., graphs: _Optional[_Iterable[_Union[Graph, _Mapping]]] = ..., gaps: _Optional[_Iterable[_Union[Gap, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., end: _Optional[_Union[End, _Mapping]] = ...) -> None: ...

class Stack(_message.Message):
    __slots__ = ("id", "outer", "frame_ids", "module")
    ID_FIELD_NUMBER: _ClassVar[int]
    OUTER_FIELD_NUMBER: _ClassVar[int]
    FRAME_IDS_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    id: int
    outer: int
    frame_ids: _containers.RepeatedScalarFieldContainer[int]
    module: str
    def __init__(self, id: _Optional[int] = ..., outer: _Optional[int] = ..., frame_ids: _Optional[_Iterable[int]] = ..., module: _Optional[str] = ...) -> None: ...

class Site(_message.Message):
    __slots__ = ("id", "op_type", "phase", "stack", "forward_stack", "derivative", "graph_id", "thread", "differentiable")
    ID_FIELD_NUMBER: _ClassVar[int]
    OP_TYPE_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    FORWARD_STACK_FIELD_NUMBER: _ClassVar[int]
    DERIVATIVE_FIELD_NUMBER: _ClassVar[int]
    GRAPH_ID_FIELD_NUMBER: _ClassVar[int]
    THREAD_FIELD_NUMBER: _ClassVar[int]
    DIFFERENTIABLE_FIELD_NUMBER: _ClassVar[int]
    id: int
    op_type: str
    phase: str
    stack: int
    forward_stack: int
    derivative: str
    graph_id: str
    thread: str
    differentiable: bool
    def __init__(self, id: _Optional[int] = ..., op_type: _Optional[str] = ..., phase: _Optional[str] = ..., stack: _Optional[int] = ..., forward_stack: _Optional[int] = ..., derivative: _Optional[str] = ..., graph_id: _Optional[str] = ..., thread: _Optional[str] = ..., differentiable: bool = ...) -> None: ...

class Spec(_message.Message):
    __slots__ = ("id", "dtype", "shape", "strides", "device", "device_id", "storage_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_ID_FIELD_NUMBER: _ClassVar[int]
    STORAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: int
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    device: str
    device_id: int
    storage_bytes: int
    def __init__(self, id: _Optional[int] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ..., device: _Optional[str] = ..., device_id: _Optional[int] = ..., storage_bytes: _Optional[int] = ...) -> None: ...

class Text(_message.Message):
    __slots__ = ("id", "text")
    ID_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    id: int
    text: str
    def __init__(self, id: _Optional[int] = ..., text: _Optional[str] = ...) -> None: ...

class KeptValue(_message.Message):
    __slots__ = ("tensor", "dtype", "shape", "start", "offset", "crc")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    CRC_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    start: _containers.RepeatedScalarFieldContainer[int]
    offset: int
    crc: int
    def __init__(self, tensor: _Optional[int] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., start: _Optional[_Iterable[int]] = ..., offset: _Optional[int] = ..., crc: _Optional[int] = ...) -> None: ...

class Capsule(_message.Message):
    __slots__ = ("index", "tensors", "partial", "bad_rows", "bad_row_count")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    BAD_ROWS_FIELD_NUMBER: _ClassVar[int]
    BAD_ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    index: int
    tensors: _containers.RepeatedScalarFieldContainer[int]
    partial: bool
    bad_rows: _containers.RepeatedScalarFieldContainer[int]
    bad_row_count: int
    def __init__(self, index: _Optional[int] = ..., tensors: _Optional[_Iterable[int]] = ..., partial: bool = ..., bad_rows: _Optional[_Iterable[int]] = ..., bad_row_count: _Optional[int] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("graph_id", "name", "kind", "content")
    GRAPH_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    graph_id: str
    name: str
    kind: str
    content: bytes
    def __init__(self, graph_id: _Optional[str] = ..., name: _Optional[str] = ..., kind: _Optional[str] = ..., content: _Optional[bytes] = ...) -> None: ...

class Gap(_message.Message):
    __slots__ = ("index", "first_step", "end_step", "reason")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    END_STEP_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    index: int
    first_step: int
    end_step: int
    reason: str
    def __init__(self, index: _Optional[int] = ..., first_step: _Optional[int] = ..., end_step: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("index", "error")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    index: int
    error: str
    def __init__(self, index: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class End(_message.Message):
    __slots__ = ("executions", "error", "recorder_error", "stack")
    EXECUTIONS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RECORDER_ERROR_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    executions: int
    error: str
    recorder_error: str
    stack: int
    def __init__(self, executions: _Optional[int] = ..., error: _Optional[str] = ..., recorder_error: _Optional[str] = ..., stack: _Optional[int] = ...) -> None: ...
