"""Homomorphic encryption libraries on the same CPU. Needs the [peers] extra."""

from collections.abc import Callable, Iterator

import concrete_ml_extensions as concrete
import numpy as np
import tenseal

from veilmul.bench.harness import Bench, ResultTable, Row, mean, time_calls
from veilmul.bench.products import gaussian
from veilmul_common.arrays import Array

_CONCRETE_BITS = 8  # of each operand, which fills the 27 bits that its default parameters have


def run(bench: Bench) -> Iterator[ResultTable]:
    width = 64 if bench.quick else 1024
    w, x = gaussian(width, width), gaussian(width)
    rows: list[Row] = []
    with bench.connect(level=2) as client:
        multipliers: dict[str, Callable[[Array], Array]] = {
            "Veilmul, level 2": client.upload(w),
            "TenSEAL (CKKS)": _tenseal(w),
            "concrete-ml-extensions": _concrete(w),
        }
        for name, multiply in multipliers.items():
            error = np.linalg.norm(multiply(x) - w @ x) / np.linalg.norm(w @ x)
            seconds = mean(time_calls(lambda: multiply(x))).wall  # noqa: B023
            rows.append({"library": name, "one_row_s": seconds, "error": float(error)})
    note = (
        f"One private row at width {width}, keys ready. Only Veilmul's time includes a network "
        "and a check of the answer."
    )
    yield ResultTable(
        "Peers",
        note,
        [{**row, "slower_by": row["one_row_s"] / rows[0]["one_row_s"]} for row in rows],
    )


def _tenseal(w: Array) -> Callable[[Array], Array]:
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 8192, coeff_mod_bit_sizes=[60, 40, 60])
    context.global_scale = 2.0**40
    context.generate_galois_keys()
    plain = tenseal.plain_tensor(w.T.tolist())
    return lambda x: np.array(tenseal.ckks_vector(context, x.tolist()).mm(plain).decrypt())


def _concrete(w: Array) -> Callable[[Array], Array]:
    params = concrete.MatmulCryptoParameters.deserialize(concrete.default_params())
    secret, compression = concrete.create_private_key(params)
    plain, w_unit = _quantised(np.ascontiguousarray(w.T))

    def multiply(x: Array) -> Array:
        row, x_unit = _quantised(x[None])
        encrypted = concrete.encrypt_matrix(secret, params, row)
        product = concrete.matrix_multiplication(encrypted, plain, compression)
        words = concrete.decrypt_matrix(product, secret, params, len(w))
        return words[0].astype(np.int64) * w_unit * x_unit

    return multiply


def _quantised(values: Array) -> tuple[Array, float]:
    unit = float(np.abs(values).max()) / (2 ** (_CONCRETE_BITS - 1) - 1)
    return np.rint(values / unit).astype(np.int64).view(np.uint64), unit
