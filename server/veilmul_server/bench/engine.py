"""Times the engine against the bare limb products that it is made of, and prints JSON rows."""

import json
import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from veilmul_common.protocol.params import MATRIX_NORM
from veilmul_server.engine.selftest import choose_engine


def measure(width: int, rows: int) -> dict[str, Any]:
    engine, random = choose_engine(), np.random.default_rng(0)
    device = torch.device("cpu" if engine.device_name == "CPU" else "cuda")

    def seconds(work: Callable[[], object]) -> float:
        def finished() -> None:
            work()
            if device.type == "cuda":
                torch.cuda.synchronize()

        return min(timeit.repeat(finished, number=1, repeat=4))

    weights = random.standard_normal((width, width), np.float32)
    weights *= MATRIX_NORM / np.sqrt(width)
    operand = engine.load(weights.astype(np.int32).view(np.uint8).reshape(width, width, 4))
    values = random.integers(0, 256, (rows, width, 8), np.uint8)
    on_device = torch.from_numpy(values).to(device)
    limbs = operand.slabs[0]
    count = sum(8 - place for place in range(len(limbs)))
    a = torch.randint(-128, 128, (rows, width), dtype=torch.int8, device=device)
    b = torch.randint(-128, 128, (width, width), dtype=torch.int8, device=device)
    bare = count * seconds(lambda: torch._int_mm(a, b.T))
    product = seconds(lambda: engine.words(operand, on_device))
    return {
        "width": width,
        "rows": rows,
        "engine": f"{engine.device_name} {engine.name}",
        "limb_products": count,
        "bare_s": bare,
        "product_s": product,
        "with_copies_s": seconds(lambda: engine.multiply(operand, values, 5)),
        "efficiency": bare / product,
    }


if __name__ == "__main__":
    print(json.dumps([measure(*case) for case in json.loads(sys.argv[1])]))
