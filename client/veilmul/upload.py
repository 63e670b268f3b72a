"""Setting up one integer matrix: put it on the server, and make its check vectors and pads."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from veilmul.net.pipeline import Job, Step
from veilmul.net.stored import StoredMatrix
from veilmul.scheme import Scheme
from veilmul.secret.freivalds import Check
from veilmul.secret.hiding import HidingKey
from veilmul.secret.lattice import LatticePads
from veilmul.secret.pads import PadPool, PadSource
from veilmul.secret.precomputed import PrecomputedPads
from veilmul.secret.product import Product, read_full_product, stored_outputs
from veilmul.session import Session
from veilmul.stats import Tally
from veilmul_common.jit import Bytes, Fixed, Words
from veilmul_common.params import RING_DEGREE, VISIBLE_VALUE_BYTES
from veilmul_common.wire import CHUNK_BYTES

_LARGEST_CHUNK_BYTES = 4 * CHUNK_BYTES
_CHUNKS_TO_OVERLAP = 8


class Term(NamedTuple):
    """One integer matrix: the server's side and the client's."""

    stored: StoredMatrix
    product: Product


def chunk_rows(rows: int, row_bytes: int) -> int:
    """Rows to a message: a power of two, so that chunks seldom straddle blocks of pads.

    Large chunks cost both ends less by the byte, but a job needs several for its stages to overlap.
    """
    size = min(max(rows * row_bytes // _CHUNKS_TO_OVERLAP, CHUNK_BYTES), _LARGEST_CHUNK_BYTES)
    return 1 << (max(1, size // row_bytes).bit_length() - 1)


def upload_term(session: Session, integers: Fixed, scheme: Scheme) -> Term:
    outputs, inputs = integers.shape
    hiding = HidingKey(outputs, inputs) if scheme.hidden else None
    if hiding:
        stored = StoredMatrix(outputs + RING_DEGREE, inputs, 8, hiding.encrypt(integers))
    else:
        stored = StoredMatrix(outputs, inputs, VISIBLE_VALUE_BYTES, _visible_parts(integers))
    try:
        session.store(stored)
        source: PadSource | None = None
        if scheme.pads == "lattice":
            source = _lattice_pads(session, stored, integers, scheme, hiding)
        elif scheme.pads == "precomputed":
            source = PrecomputedPads(integers, scheme.params.word_bits)
    except BaseException:
        session.release([stored])
        raise
    check = Check(outputs, inputs)
    check.absorb(integers)
    pads = PadPool(source, outputs, inputs, session.budget) if source else None
    return Term(stored, Product(scheme.params, session.alpha, outputs, check, hiding, pads))


def _visible_parts(integers: Fixed) -> Iterator[Words]:
    step = max(1, CHUNK_BYTES // (VISIBLE_VALUE_BYTES * integers.shape[1]))
    for start in range(0, len(integers), step):
        yield integers[start : start + step].astype(np.uint64)


def _lattice_pads(
    session: Session,
    stored: StoredMatrix,
    integers: Fixed,
    scheme: Scheme,
    hiding: HidingKey | None,
) -> LatticePads:
    """Ask for the hint W·a, an ordinary product at full width, and check it."""
    outputs, inputs = integers.shape
    source = LatticePads(session.public, outputs, inputs, session.budget)
    check = Check(outputs, inputs, of_words=True)
    check.absorb(integers)
    full_width = dataclasses.replace(scheme.params, reply_bytes=8)
    row_bytes = 8 * max(inputs, stored_outputs(outputs, hidden=scheme.hidden))
    step = min(chunk_rows(RING_DEGREE, row_bytes), RING_DEGREE)

    def begin(index: int, _: Tally) -> Step:
        a = session.public.rows(range(index * step, (index + 1) * step), 0, inputs)

        def finish(replies: list[Bytes], _: Tally) -> None:
            source.hint.fill(index * step, read_full_product(replies[0], a, outputs, check, hiding))

        request = session.request(stored, a.reshape(-1).view(np.uint8), step, full_width)
        return Step([request], [stored], finish)

    session.run(Job(RING_DEGREE // step, step * row_bytes, begin, is_setup=True))
    source.hint.transform()
    return source
