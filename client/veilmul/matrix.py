"""The handle that `Client.upload` returns."""

from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from veilmul.core.remote import RemoteMatrix
from veilmul.secret.pads.source import PadKind
from veilmul.support import arrays

if TYPE_CHECKING:
    import torch


class Matrix:
    """A matrix `w` on the server. Calling it gives `x @ w.T`, masked and checked. Thread-safe."""

    def __init__(self, remote: RemoteMatrix, dtype: np.dtype[Any]) -> None:
        self._remote = remote
        self._dtype = dtype

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs)"""
        shape = self._remote.scheme.shape
        return shape.outputs, shape.inputs

    @property
    def pads(self) -> PadKind:
        """Where the one-time pads come from; "none" at levels 0 and 1."""
        return self._remote.scheme.pads.name

    @property
    def precision(self) -> Literal["standard", "high"]:
        return "high" if self._remote.scheme.high else "standard"

    @property
    def hidden(self) -> bool:
        """Whether the server holds only an encryption of the matrix."""
        return self._remote.scheme.shape.hidden

    @overload
    def __call__(self, x: "torch.Tensor") -> "torch.Tensor": ...

    @overload
    def __call__(self, x: ArrayLike) -> NDArray[np.floating[Any]]: ...

    def __call__(self, x: Any) -> Any:
        """`x @ w.T` for `x` of shape (..., inputs).

        A tensor gives a tensor of its own type and device. Anything else gives an array of the
        type that NumPy's product would have, with float64 in place of integers.
        """
        array = arrays.as_array(x, "x")
        rows = arrays.read_inputs(array, self.shape[1])
        is_tensor = arrays.is_tensor(x)
        dtype = np.result_type(array.dtype, self._dtype)
        if is_tensor and array.dtype.kind == "f":
            dtype = array.dtype
        out = self._remote.blank_result(rows, arrays.working_type(dtype))
        self._remote.multiply(rows, out)
        result = out.reshape(*rows.leading, self.shape[0])
        if is_tensor:
            from veilmul.support.tensors import like_tensor

            return like_tensor(result, x)
        return result.astype(dtype, copy=False) if dtype.kind == "f" else result

    def prepare(self, rows: int) -> None:
        """Make the pads for a call of `rows` rows now, so that the call itself is quicker."""
        self._remote.prepare(rows)

    def close(self) -> None:
        """Free the matrix here and on the server. Closing the client does this too."""
        self._remote.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Matrix cannot be copied or pickled: its pads must be used only once")

    def __repr__(self) -> str:
        return (
            f"Matrix(shape={self.shape}, pads={self.pads!r}, precision={self.precision!r}, "
            f"hidden={self.hidden})"
        )
