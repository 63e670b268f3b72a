from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[DType]
    DTYPE_FLOAT32: _ClassVar[DType]
    DTYPE_FLOAT64: _ClassVar[DType]
    DTYPE_INT64: _ClassVar[DType]
    DTYPE_INT32: _ClassVar[DType]
    DTYPE_BOOL: _ClassVar[DType]
DTYPE_UNSPECIFIED: DType
DTYPE_FLOAT32: DType
DTYPE_FLOAT64: DType
DTYPE_INT64: DType
DTYPE_INT32: DType
DTYPE_BOOL: DType

class ListRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Listing(_message.Message):
    __slots__ = ("models",)
    class Model(_message.Message):
        __slots__ = ("name", "root", "plugin", "parameters")
        NAME_FIELD_NUMBER: _ClassVar[int]
        ROOT_FIELD_NUMBER: _ClassVar[int]
        PLUGIN_FIELD_NUMBER: _ClassVar[int]
        PARAMETERS_FIELD_NUMBER: _ClassVar[int]
        name: str
        root: bytes
        plugin: str
        parameters: int
        def __init__(self, name: _Optional[str] = ..., root: _Optional[bytes] = ..., plugin: _Optional[str] = ..., parameters: _Optional[int] = ...) -> None: ...
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[Listing.Model]
    def __init__(self, models: _Optional[_Iterable[_Union[Listing.Model, _Mapping]]] = ...) -> None: ...

class PieceRequest(_message.Message):
    __slots__ = ("root", "key")
    ROOT_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    root: bytes
    key: str
    def __init__(self, root: _Optional[bytes] = ..., key: _Optional[str] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("values", "proof")
    class Step(_message.Message):
        __slots__ = ("bit", "sibling")
        BIT_FIELD_NUMBER: _ClassVar[int]
        SIBLING_FIELD_NUMBER: _ClassVar[int]
        bit: int
        sibling: bytes
        def __init__(self, bit: _Optional[int] = ..., sibling: _Optional[bytes] = ...) -> None: ...
    VALUES_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    proof: _containers.RepeatedCompositeFieldContainer[Piece.Step]
    def __init__(self, values: _Optional[bytes] = ..., proof: _Optional[_Iterable[_Union[Piece.Step, _Mapping]]] = ...) -> None: ...

class NamedTensor(_message.Message):
    __slots__ = ("name", "dtype", "shape", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    values: bytes
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., values: _Optional[bytes] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("root", "inputs")
    ROOT_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    root: bytes
    inputs: _containers.RepeatedCompositeFieldContainer[NamedTensor]
    def __init__(self, root: _Optional[bytes] = ..., inputs: _Optional[_Iterable[_Union[NamedTensor, _Mapping]]] = ...) -> None: ...

class RunReply(_message.Message):
    __slots__ = ("outputs",)
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[NamedTensor]
    def __init__(self, outputs: _Optional[_Iterable[_Union[NamedTensor, _Mapping]]] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("version", "tensors", "matrices", "assets", "program", "language_model")
    class Tensor(_message.Message):
        __slots__ = ("names", "dtype", "shape")
        NAMES_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        names: _containers.RepeatedScalarFieldContainer[str]
        dtype: DType
        shape: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, names: _Optional[_Iterable[str]] = ..., dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
    class Weight(_message.Message):
        __slots__ = ("names", "shape", "flipped")
        NAMES_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        FLIPPED_FIELD_NUMBER: _ClassVar[int]
        names: _containers.RepeatedScalarFieldContainer[str]
        shape: _containers.RepeatedScalarFieldContainer[int]
        flipped: bool
        def __init__(self, names: _Optional[_Iterable[str]] = ..., shape: _Optional[_Iterable[int]] = ..., flipped: bool = ...) -> None: ...
    class Matrix(_message.Message):
        __slots__ = ("weights", "groups")
        WEIGHTS_FIELD_NUMBER: _ClassVar[int]
        GROUPS_FIELD_NUMBER: _ClassVar[int]
        weights: _containers.RepeatedCompositeFieldContainer[Manifest.Weight]
        groups: int
        def __init__(self, weights: _Optional[_Iterable[_Union[Manifest.Weight, _Mapping]]] = ..., groups: _Optional[int] = ...) -> None: ...
    class Asset(_message.Message):
        __slots__ = ("name", "size")
        NAME_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        name: str
        size: int
        def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    MATRICES_FIELD_NUMBER: _ClassVar[int]
    ASSETS_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_MODEL_FIELD_NUMBER: _ClassVar[int]
    version: int
    tensors: _containers.RepeatedCompositeFieldContainer[Manifest.Tensor]
    matrices: _containers.RepeatedCompositeFieldContainer[Manifest.Matrix]
    assets: _containers.RepeatedCompositeFieldContainer[Manifest.Asset]
    program: Program
    language_model: LanguageModel
    def __init__(self, version: _Optional[int] = ..., tensors: _Optional[_Iterable[_Union[Manifest.Tensor, _Mapping]]] = ..., matrices: _Optional[_Iterable[_Union[Manifest.Matrix, _Mapping]]] = ..., assets: _Optional[_Iterable[_Union[Manifest.Asset, _Mapping]]] = ..., program: _Optional[_Union[Program, _Mapping]] = ..., language_model: _Optional[_Union[LanguageModel, _Mapping]] = ...) -> None: ...

class LanguageModel(_message.Message):
    __slots__ = ("task", "config")
    TASK_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    task: str
    config: str
    def __init__(self, task: _Optional[str] = ..., config: _Optional[str] = ...) -> None: ...

class Program(_message.Message):
    __slots__ = ("inputs", "nodes", "outputs", "returns_tuple")
    class Dimension(_message.Message):
        __slots__ = ("least", "most", "symbol")
        LEAST_FIELD_NUMBER: _ClassVar[int]
        MOST_FIELD_NUMBER: _ClassVar[int]
        SYMBOL_FIELD_NUMBER: _ClassVar[int]
        least: int
        most: int
        symbol: str
        def __init__(self, least: _Optional[int] = ..., most: _Optional[int] = ..., symbol: _Optional[str] = ...) -> None: ...
    class Input(_message.Message):
        __slots__ = ("name", "dtype", "shape", "example")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        EXAMPLE_FIELD_NUMBER: _ClassVar[int]
        name: str
        dtype: DType
        shape: _containers.RepeatedCompositeFieldContainer[Program.Dimension]
        example: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[_Union[Program.Dimension, _Mapping]]] = ..., example: _Optional[_Iterable[int]] = ...) -> None: ...
    class Node(_message.Message):
        __slots__ = ("op", "args", "kwargs")
        class KwargsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: Value
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...
        OP_FIELD_NUMBER: _ClassVar[int]
        ARGS_FIELD_NUMBER: _ClassVar[int]
        KWARGS_FIELD_NUMBER: _ClassVar[int]
        op: str
        args: _containers.RepeatedCompositeFieldContainer[Value]
        kwargs: _containers.MessageMap[str, Value]
        def __init__(self, op: _Optional[str] = ..., args: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., kwargs: _Optional[_Mapping[str, Value]] = ...) -> None: ...
    class Output(_message.Message):
        __slots__ = ("name", "value")
        NAME_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        name: str
        value: int
        def __init__(self, name: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    RETURNS_TUPLE_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Program.Input]
    nodes: _containers.RepeatedCompositeFieldContainer[Program.Node]
    outputs: _containers.RepeatedCompositeFieldContainer[Program.Output]
    returns_tuple: bool
    def __init__(self, inputs: _Optional[_Iterable[_Union[Program.Input, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[Program.Node, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Program.Output, _Mapping]]] = ..., returns_tuple: bool = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("result", "tensor", "weight", "integer", "real", "flag", "text", "dtype", "list")
    class List(_message.Message):
        __slots__ = ("items",)
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedCompositeFieldContainer[Value]
        def __init__(self, items: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...
    RESULT_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    result: int
    tensor: str
    weight: str
    integer: int
    real: float
    flag: bool
    text: str
    dtype: DType
    list: Value.List
    def __init__(self, result: _Optional[int] = ..., tensor: _Optional[str] = ..., weight: _Optional[str] = ..., integer: _Optional[int] = ..., real: _Optional[float] = ..., flag: bool = ..., text: _Optional[str] = ..., dtype: _Optional[_Union[DType, str]] = ..., list: _Optional[_Union[Value.List, _Mapping]] = ...) -> None: ...
