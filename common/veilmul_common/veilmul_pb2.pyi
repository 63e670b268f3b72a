from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Priority(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PRIORITY_NORMAL: _ClassVar[Priority]
    PRIORITY_URGENT: _ClassVar[Priority]
    PRIORITY_BATCH: _ClassVar[Priority]
PRIORITY_NORMAL: Priority
PRIORITY_URGENT: Priority
PRIORITY_BATCH: Priority

class DescribeRequest(_message.Message):
    __slots__ = ("user", "device")
    USER_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    user: bytes
    device: bytes
    def __init__(self, user: _Optional[bytes] = ..., device: _Optional[bytes] = ...) -> None: ...

class ServerInfo(_message.Message):
    __slots__ = ("protocol", "version", "device", "engine", "deployment", "queued", "busy", "stored_bytes", "stored_limit")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    DEPLOYMENT_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORED_LIMIT_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    device: str
    engine: str
    deployment: str
    queued: int
    busy: float
    stored_bytes: int
    stored_limit: int
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., device: _Optional[str] = ..., engine: _Optional[str] = ..., deployment: _Optional[str] = ..., queued: _Optional[int] = ..., busy: _Optional[float] = ..., stored_bytes: _Optional[int] = ..., stored_limit: _Optional[int] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("values", "part", "product")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    PRODUCT_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    part: MatrixPart
    product: Product
    def __init__(self, values: _Optional[bytes] = ..., part: _Optional[_Union[MatrixPart, _Mapping]] = ..., product: _Optional[_Union[Product, _Mapping]] = ...) -> None: ...

class MatrixPart(_message.Message):
    __slots__ = ("outputs", "inputs", "value_bytes", "rows", "columns", "seed")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    VALUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    outputs: int
    inputs: int
    value_bytes: int
    rows: int
    columns: int
    seed: bytes
    def __init__(self, outputs: _Optional[int] = ..., inputs: _Optional[int] = ..., value_bytes: _Optional[int] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ..., seed: _Optional[bytes] = ...) -> None: ...

class Product(_message.Message):
    __slots__ = ("matrix", "rows", "word_bytes", "reply_bytes", "priority", "convolution", "pad_key", "seeded")
    MATRIX_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    WORD_BYTES_FIELD_NUMBER: _ClassVar[int]
    REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CONVOLUTION_FIELD_NUMBER: _ClassVar[int]
    PAD_KEY_FIELD_NUMBER: _ClassVar[int]
    SEEDED_FIELD_NUMBER: _ClassVar[int]
    matrix: bytes
    rows: int
    word_bytes: int
    reply_bytes: int
    priority: Priority
    convolution: Convolution
    pad_key: bytes
    seeded: SeededRows
    def __init__(self, matrix: _Optional[bytes] = ..., rows: _Optional[int] = ..., word_bytes: _Optional[int] = ..., reply_bytes: _Optional[int] = ..., priority: _Optional[_Union[Priority, str]] = ..., convolution: _Optional[_Union[Convolution, _Mapping]] = ..., pad_key: _Optional[bytes] = ..., seeded: _Optional[_Union[SeededRows, _Mapping]] = ...) -> None: ...

class SeededRows(_message.Message):
    __slots__ = ("seed", "first_row")
    SEED_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    seed: bytes
    first_row: int
    def __init__(self, seed: _Optional[bytes] = ..., first_row: _Optional[int] = ...) -> None: ...

class Convolution(_message.Message):
    __slots__ = ("in_channels", "out_channels", "groups", "size", "kernel", "stride", "padding", "dilation")
    IN_CHANNELS_FIELD_NUMBER: _ClassVar[int]
    OUT_CHANNELS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    DILATION_FIELD_NUMBER: _ClassVar[int]
    in_channels: int
    out_channels: int
    groups: int
    size: _containers.RepeatedScalarFieldContainer[int]
    kernel: _containers.RepeatedScalarFieldContainer[int]
    stride: _containers.RepeatedScalarFieldContainer[int]
    padding: _containers.RepeatedScalarFieldContainer[int]
    dilation: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, in_channels: _Optional[int] = ..., out_channels: _Optional[int] = ..., groups: _Optional[int] = ..., size: _Optional[_Iterable[int]] = ..., kernel: _Optional[_Iterable[int]] = ..., stride: _Optional[_Iterable[int]] = ..., padding: _Optional[_Iterable[int]] = ..., dilation: _Optional[_Iterable[int]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("values", "missing", "draining")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    missing: bool
    draining: bool
    def __init__(self, values: _Optional[bytes] = ..., missing: bool = ..., draining: bool = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("matrices",)
    MATRICES_FIELD_NUMBER: _ClassVar[int]
    matrices: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, matrices: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Released(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
