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


def choose_engine(device_name: str = "auto") -> LimbEngine:
    device = choose_device(device_name)
    engines = [LimbEngine(device, product) for product in (INT8, FLOAT64)]
    int8_seconds, float64_seconds = map(known_answer_seconds, engines)
    if int8_seconds is None:
        _log.warning("int8 products failed the start-up test here; using float64")
    elif device.type == "cuda" or int8_seconds < 3 * (float64_seconds or np.inf):
        return engines[0]
    if float64_seconds is None:
        raise VeilmulError(f"{device} gives wrong products, so the server will not start")
    return engines[1]


def known_answer_seconds(engine: Engine) -> float | None:
    """The best time of a large product, or None if the engine gets it wrong."""
    random = np.random.default_rng(0)
    matrix = random.integers(-(2**15), 2**15 - 128, (_OUTPUTS, _INPUTS), np.int64)
    words = random.integers(0, 2**64, (_ROWS, _INPUTS), np.uint64)
    # The largest limbs, all of one sign, are what makes a saturating instruction fail.
    matrix[0], matrix[1], words[0], words[1] = 0x7F7F, -0x8080, 2**64 - 1, 0
    expected = words @ matrix.view(np.uint64).T
    values = words.view(np.uint8).reshape(_ROWS, _INPUTS, 8)
    seconds = []
    try:
        operand = engine.load(matrix.view(np.uint8).reshape(_OUTPUTS, _INPUTS, 8))
        for rows in (1, _ROWS, _ROWS, _ROWS):
            start = time.thread_time()
            found = engine.multiply(operand, values[:rows], 8)
            seconds.append(time.thread_time() - start)
            if found.tobytes() != expected[:rows].tobytes():
                return None
    except RuntimeError as error:  # a device without this kind of product
        _log.warning("%s products do not run here: %s", engine.name, error)
        return None
    return min(seconds[1:])


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {name} was asked for, but torch finds no such GPU")
    return device
