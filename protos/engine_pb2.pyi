from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Snapshot(_message.Message):
    __slots__ = ("entry", "embedded")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    EMBEDDED_FIELD_NUMBER: _ClassVar[int]
    entry: Computation
    embedded: _containers.RepeatedCompositeFieldContainer[Computation]
    def __init__(self, entry: _Optional[_Union[Computation, _Mapping]] = ..., embedded: _Optional[_Iterable[_Union[Computation, _Mapping]]] = ...) -> None: ...

class Computation(_message.Message):
    __slots__ = ("handle", "name", "instructions")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTIONS_FIELD_NUMBER: _ClassVar[int]
    handle: int
    name: str
    instructions: _containers.RepeatedCompositeFieldContainer[Instruction]
    def __init__(self, handle: _Optional[int] = ..., name: _Optional[str] = ..., instructions: _Optional[_Iterable[_Union[Instruction, _Mapping]]] = ...) -> None: ...

class Instruction(_message.Message):
    __slots__ = ("op", "operands", "attributes", "shape", "callees", "literal", "metadata", "sharding", "forward")
    OP_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    CALLEES_FIELD_NUMBER: _ClassVar[int]
    LITERAL_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    SHARDING_FIELD_NUMBER: _ClassVar[int]
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    op: str
    operands: _containers.RepeatedScalarFieldContainer[int]
    attributes: _containers.RepeatedCompositeFieldContainer[Attribute]
    shape: Shape
    callees: _containers.RepeatedCompositeFieldContainer[Callee]
    literal: bytes
    metadata: Metadata
    sharding: Sharding
    forward: int
    def __init__(self, op: _Optional[str] = ..., operands: _Optional[_Iterable[int]] = ..., attributes: _Optional[_Iterable[_Union[Attribute, _Mapping]]] = ..., shape: _Optional[_Union[Shape, _Mapping]] = ..., callees: _Optional[_Iterable[_Union[Callee, _Mapping]]] = ..., literal: _Optional[bytes] = ..., metadata: _Optional[_Union[Metadata, _Mapping]] = ..., sharding: _Optional[_Union[Sharding, _Mapping]] = ..., forward: _Optional[int] = ...) -> None: ...

class Attribute(_message.Message):
    __slots__ = ("name", "flag", "integer", "real", "text", "integers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    INTEGERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    flag: bool
    integer: int
    real: float
    text: str
    integers: Integers
    def __init__(self, name: _Optional[str] = ..., flag: bool = ..., integer: _Optional[int] = ..., real: _Optional[float] = ..., text: _Optional[str] = ..., integers: _Optional[_Union[Integers, _Mapping]] = ...) -> None: ...

class Integers(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, values: _Optional[_Iterable[int]] = ...) -> None: ...

class Shape(_message.Message):
    __slots__ = ("dtype", "dims", "elements")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    dims: _containers.RepeatedScalarFieldContainer[int]
    elements: _containers.RepeatedCompositeFieldContainer[Shape]
    def __init__(self, dtype: _Optional[str] = ..., dims: _Optional[_Iterable[int]] = ..., elements: _Optional[_Iterable[_Union[Shape, _Mapping]]] = ...) -> None: ...

class Callee(_message.Message):
    __slots__ = ("handle", "version")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    handle: int
    version: int
    def __init__(self, handle: _Optional[int] = ..., version: _Optional[int] = ...) -> None: ...

class Metadata(_message.Message):
    __slots__ = ("op_type", "name", "source_file", "source_line", "module", "phase")
    OP_TYPE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FILE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_LINE_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    op_type: str
    name: str
    source_file: str
    source_line: int
    module: str
    phase: str
    def __init__(self, op_type: _Optional[str] = ..., name: _Optional[str] = ..., source_file: _Optional[str] = ..., source_line: _Optional[int] = ..., module: _Optional[str] = ..., phase: _Optional[str] = ...) -> None: ...

class Sharding(_message.Message):
    __slots__ = ("devices", "tiles")
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedScalarFieldContainer[str]
    tiles: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, devices: _Optional[_Iterable[str]] = ..., tiles: _Optional[_Iterable[int]] = ...) -> None: ...
