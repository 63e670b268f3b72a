"""Names for the kinds of array that Veilmul passes around."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint64]  # unsigned, because only unsigned overflow is defined to wrap
Fixed = NDArray[np.int32]  # weights or inputs in fixed point
Integers = NDArray[np.int64]  # their products
Noise = NDArray[np.int8]
Floats = NDArray[np.float64]
Array = NDArray[Any]
