"""Choosing an engine that is proved exact on this machine.

`torch._int_mm` is silently wrong under some CPU settings, and slow where the CPU has no VNNI.
"""

import logging
import time

import numpy as np
import torch

from veilmul_common.errors import InputError, VeilmulError
from veilmul_server.engine import Engine
from veilmul_server.engine.limbs import FLOAT64, INT8, LimbEngine

_log = logging.getLogger(__name__)

_OUTPUTS, _INPUTS, _ROWS = 136, 4099, 40
# Rows and word bytes. They reach every form of the fused kernels, so none is compiled in service.
_CASES = [(1, 8), (5, 5), *[(_ROWS, 8)] * 3]


def choose_engine(device_name: str = "auto") -> LimbEngine:
    device = choose_device(device_name)
    if device.type == "cuda" and (fused := _proved_fused_engine(device)):
        return fused
    engines = [LimbEngine(device, product) for product in (INT8, FLOAT64)]
    int8_seconds, float64_seconds = map(known_answer_seconds, engines)
    if int8_seconds is None:
        _log.warning("int8 products failed the start-up test here; using float64")
    elif device.type == "cuda" or int8_seconds < 3 * (float64_seconds or np.inf):
        return engines[0]
    if float64_seconds is None:
        raise VeilmulError(f"{device} gives wrong products, so the server will not start")
    return engines[1]


def _proved_fused_engine(device: torch.device) -> LimbEngine | None:
    try:
        from veilmul_server.engine.fused import FusedEngine

        engine = FusedEngine(device)
        if known_answer_seconds(engine) is not None:
            return engine
        reason = "they failed the start-up test"
    except Exception as error:  # no Triton, no C compiler, no cache folder, or too old a GPU
        reason = repr(error)
    _log.warning("using torch's slower products in place of the fused kernels: %s", reason)
    return None


def known_answer_seconds(engine: Engine) -> float | None:
    """The best time of a large product, or None if the engine gets it wrong."""
    random = np.random.default_rng(0)
    matrix = random.integers(-(2**15), 2**15 - 128, (_OUTPUTS, _INPUTS), np.int64)
    words = random.integers(0, 2**64, (_ROWS, _INPUTS), np.uint64)
    # The largest limbs, all of one sign, are what makes a saturating instruction fail.
    matrix[0], matrix[1], words[0], words[1] = 0x7F7F, -0x8080, 2**64 - 1, 0
    expected = (words @ matrix.view(np.uint64).T)[:, :, None].view(np.uint8)
    values = words[:, :, None].view(np.uint8)
    seconds = []
    try:
        operand = engine.load(matrix[:, :, None].view(np.uint8))
        for rows, width in _CASES:
            start = time.thread_time()
            found = engine.multiply(operand, np.ascontiguousarray(values[:rows, :, :width]), width)
            seconds.append(time.thread_time() - start)
            if not np.array_equal(found, expected[:rows, :, :width]):
                return None
    except RuntimeError as error:  # a device without this kind of product
        _log.warning("%s products do not run here: %s", engine.name, error)
        return None
    return min(seconds[-3:])


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {name} was asked for, but torch finds no such GPU")
    return device
