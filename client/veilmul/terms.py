"""One integer matrix: putting it on the server, and giving it check vectors and pads."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from veilmul.net.pipeline import Job, Step, chunk_rows
from veilmul.net.requests import Requests
from veilmul.net.stored import Stored, StoredMatrix
from veilmul.scheme import Scheme
from veilmul.secret import convolution, precomputed
from veilmul.secret.dealt import DealerPads
from veilmul.secret.freivalds import Check
from veilmul.secret.hiding import HidingKey
from veilmul.secret.lattice import LatticePads
from veilmul.secret.pads import PadPool, PadSource
from veilmul.secret.product import Product, read_full_product, stored_outputs
from veilmul.session import Session
from veilmul.stats import Tally
from veilmul_common.geometry import Geometry
from veilmul_common.jit import Bytes, Fixed, Words
from veilmul_common.params import RING_DEGREE, VISIBLE_VALUE_BYTES
from veilmul_common.wire import CHUNK_BYTES


@dataclass
class Known:
    """What the client knows of an integer matrix that a server has."""

    stored: Stored
    check: Check
    hint_check: Check | None = None  # for lattice pads
    integers: Fixed | None = None  # for precomputed pads
    hiding: HidingKey | None = None


class Term(NamedTuple):
    """One integer product, ready to run."""

    requests: Requests
    product: Product


def upload_integers(session: Session, integers: Fixed, scheme: Scheme, groups: int = 1) -> Known:
    outputs, inputs = integers.shape
    hiding = HidingKey(outputs, inputs) if scheme.hidden else None
    if hiding:
        stored = StoredMatrix(outputs + RING_DEGREE, inputs, 8, hiding.encrypt(integers))
    else:
        stored = StoredMatrix(outputs, inputs, VISIBLE_VALUE_BYTES, _visible_parts(integers))
    known = Known(stored, Check(outputs, inputs * groups), hiding=hiding)
    known.check.absorb_rows(integers, groups=groups)
    if scheme.pads == "lattice":
        known.hint_check = Check(outputs, inputs, of_words=True)
        known.hint_check.absorb(integers)
    if scheme.pads == "precomputed":
        known.integers = integers
    try:
        session.store(stored, at_dealer_too=scheme.pads == "dealer")
    except BaseException:
        session.release([stored])
        raise
    return known


def make_term(
    session: Session, known: Known, scheme: Scheme, geometry: Geometry | None = None
) -> Term:
    requests = Requests(known.stored, scheme.params, session.priority, geometry)
    pads = None
    if scheme.pads == "lattice" and known.hint_check:
        pads = PadPool(_lattice_pads(session, known, known.hint_check, scheme), session.budget)
    elif scheme.pads == "precomputed" and known.integers is not None:
        pads = PadPool(_precomputed_pads(known.integers, scheme, geometry), session.budget)
    elif scheme.pads == "dealer":
        source = _dealer_pads(session, known, scheme, requests)
        pads = PadPool(source, session.budget, session.in_background)
    elif scheme.pads != "none":
        raise AssertionError(f"nothing to make {scheme.pads} pads from")
    check = convolution.SampleCheck(known.check, geometry) if geometry else known.check
    product = Product(scheme.params, session.alpha, scheme.outputs, check, known.hiding, pads)
    return Term(requests, product)


def _visible_parts(integers: Fixed) -> Iterator[Words]:
    step = max(1, CHUNK_BYTES // (VISIBLE_VALUE_BYTES * integers.shape[1]))
    for start in range(0, len(integers), step):
        yield integers[start : start + step].astype(np.uint64)


def _precomputed_pads(integers: Fixed, scheme: Scheme, geometry: Geometry | None) -> PadSource:
    def product(words: Words) -> Words:
        if geometry:
            return convolution.convolve(integers, words, scheme.params.word_bits, geometry)
        return precomputed.multiply(integers, words, scheme.params.word_bits)

    source = precomputed.PrecomputedPads(product, scheme.outputs, scheme.inputs)
    if geometry:  # samples are no cheaper by the dozen
        source.most_ahead = 1
    return source


def _dealer_pads(session: Session, known: Known, scheme: Scheme, requests: Requests) -> PadSource:
    def deal(key: bytes, rows: int) -> Bytes:
        got: list[Bytes] = []

        def begin(_: int, __: Tally) -> Step:
            message = requests.for_dealer(key, rows)
            return Step([message], [known.stored], lambda replies, _: got.extend(replies))

        session.run(Job(1, CHUNK_BYTES, begin, is_setup=True), session.dealer)
        return got[0]

    return DealerPads(deal, scheme.params, known.hiding, scheme.outputs, scheme.inputs)


def _lattice_pads(session: Session, known: Known, check: Check, scheme: Scheme) -> PadSource:
    """Ask for the hint W·a, an ordinary product at full width, and check it."""
    outputs, inputs = scheme.outputs, scheme.inputs
    source = LatticePads(session.public, outputs, inputs, session.budget)
    full_width = dataclasses.replace(scheme.params, reply_bytes=8)
    requests = Requests(known.stored, full_width, session.priority)
    row_bytes = 8 * max(inputs, stored_outputs(outputs, hidden=scheme.hidden))
    step = min(chunk_rows(RING_DEGREE, row_bytes), RING_DEGREE)

    def begin(index: int, _: Tally) -> Step:
        message, values = requests.for_server(step, inputs)
        a = values.view(np.uint64).reshape(step, inputs)
        session.public.write_rows(a, index * step)

        def finish(replies: list[Bytes], _: Tally) -> None:
            hint = read_full_product(replies[0], a, outputs, check, known.hiding)
            source.hint.fill(index * step, hint)

        return Step([message], [known.stored], finish)

    session.run(Job(RING_DEGREE // step, step * row_bytes, begin, is_setup=True))
    source.hint.transform()
    return source
