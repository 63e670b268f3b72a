"""Choosing an engine that is proved exact on this machine.

`torch._int_mm` is silently wrong under some CPU settings, and slow where the CPU has no VNNI.
"""

import logging
import time
import timeit

import numpy as np
import torch

from veilmul_common.arrays import Array, Bytes, Words
from veilmul_common.errors import InputError, VeilmulError
from veilmul_common.protocol.params import WIDE_BYTES
from veilmul_server.engine import Engine
from veilmul_server.engine.limbs import FLOAT64, INT8, LimbEngine

_log = logging.getLogger(__name__)

_OUTPUTS, _INPUTS, _ROWS = 136, 4099, 40
# Rows and word bytes. They reach every form of the fused kernels, so none is compiled in service.
_CASES = [(1, 8), (5, 5), (_ROWS, 8)]


def choose_engine(device_name: str = "auto") -> LimbEngine:
    device = choose_device(device_name)
    if device.type == "cuda" and (fused := _proved_fused_engine(device)):
        return fused
    int8, float64 = LimbEngine(device, INT8), LimbEngine(device, FLOAT64)
    exact = [engine for engine in (int8, float64) if _is_exact(engine)]
    if not exact:
        raise VeilmulError(f"{device} gives wrong products, so the server will not start")
    if int8 not in exact:
        _log.warning("int8 products failed the start-up test here; using float64")
    elif device.type == "cpu" and float64 in exact and _seconds(int8) > 3 * _seconds(float64):
        return float64
    return exact[0]


def _proved_fused_engine(device: torch.device) -> LimbEngine | None:
    try:
        from veilmul_server.engine.fused import FusedEngine

        engine = FusedEngine(device)
        if _is_exact(engine):
            return engine
        reason = "they failed the start-up test"
    except Exception as error:  # no Triton, no C compiler, no cache folder, or too old a GPU
        reason = repr(error)
    _log.warning("using torch's slower products in place of the fused kernels: %s", reason)
    return None


def _sample() -> tuple[Words, Words]:
    random = np.random.default_rng(0)
    matrix = random.integers(-(2**15), 2**15 - 128, (_OUTPUTS, _INPUTS), np.int64)
    words = random.integers(0, 2**64, (_ROWS, _INPUTS), np.uint64)
    # The largest limbs, all of one sign, are what makes a saturating instruction fail.
    matrix[0], matrix[1], words[0], words[1] = 0x7F7F, -0x8080, 2**64 - 1, 0
    return matrix.view(np.uint64), words


def _bytes(words: Words) -> Bytes:
    return words[:, :, None].view(np.uint8)


def _is_exact(engine: Engine) -> bool:
    matrix, words = _sample()
    values, expected = _bytes(words), _bytes(words @ matrix.T)
    try:
        operand = engine.load(_bytes(matrix))
        for rows, width in _CASES:
            found = engine.multiply(operand, np.ascontiguousarray(values[:rows, :, :width]), width)
            if not np.array_equal(found, expected[:rows, :, :width]):
                return False
        return _is_exact_on_wide_words(engine)
    except RuntimeError as error:  # a device without this kind of product
        _log.warning("%s products do not run here: %s", engine.name, error)
        return False


def _is_exact_on_wide_words(engine: Engine) -> bool:
    matrix, values = np.random.default_rng(0).integers(
        0, 256, (2, 4, _INPUTS, WIDE_BYTES), np.uint8
    )
    for raw in (matrix, values):
        raw[:2], raw[1, :, 0] = 0x7F, 0x80  # every signed digit is 127 in one row, −128 in the next
    found = engine.multiply(engine.load(matrix), values, WIDE_BYTES)
    expected = _numbers(values) @ _numbers(matrix).T % 2 ** (8 * WIDE_BYTES)
    return np.array_equal(_numbers(found), expected)


def _numbers(raw: Bytes) -> Array:
    """Python's integers, which have room for any word."""
    return np.array([[int.from_bytes(word, "little") for word in row] for row in raw], object)


def _seconds(engine: Engine) -> float:
    """The best CPU time of a product, on one thread.

    On a busy machine several threads spin while they wait for each other, which can count as
    twenty times the work.
    """
    matrix, values = map(_bytes, _sample())
    operand, threads = engine.load(matrix), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        runs = timeit.Timer(lambda: engine.multiply(operand, values, 8), timer=time.thread_time)
        return min(runs.repeat(repeat=3, number=1))
    finally:
        torch.set_num_threads(threads)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {name} was asked for, but torch finds no such GPU")
    return device
