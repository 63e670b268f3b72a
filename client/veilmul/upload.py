"""Putting a float matrix or convolution kernel on the server."""

import contextlib
from collections.abc import Iterator

from veilmul.remote import Remote, RemoteKernel
from veilmul.scheme import PadChoice, Scheme
from veilmul.secret.encoding import encode_matrix
from veilmul.secret.resolution import Resolution
from veilmul.session import Session
from veilmul.stats import Tally
from veilmul.terms import Known, make_term, upload_integers
from veilmul_common import balance
from veilmul_common.jit import Array, Fixed, Floats


def upload_matrix(
    session: Session,
    matrix: Array,
    *,
    pads: PadChoice,
    hide: bool,
    high: bool,
    input_scale: Floats | None = None,
    watch_losses: bool = True,
) -> Remote:
    """`matrix` is finite, contiguous and of floats."""
    outputs, inputs = matrix.shape
    with session.setting_up(outputs, inputs, pads, hide=hide, high=high) as scheme:
        tally = Tally()
        factors = balance.column_factors(matrix, input_scale)
        codec, parts = encode_matrix(
            matrix, factors, scheme.params, hidden=scheme.hidden, high=high
        )
        resolution = Resolution(matrix, codec) if watch_losses else None
        with _uploaded(session, parts, scheme, 1, tally) as known:
            terms = [make_term(session, each, scheme) for each in known]
            remote = Remote(session, scheme, codec, terms, resolution)
            remote.release = session.release_when_forgotten(remote, [k.stored for k in known])
            return remote


def upload_kernel(
    session: Session, matrix: Array, taps: int, groups: int, *, pads: PadChoice, high: bool
) -> RemoteKernel:
    """`matrix` is a kernel in the order that `Geometry` describes. Kernels are never hidden."""
    outputs, inputs = matrix.shape
    with session.setting_up(outputs, inputs, pads, high=high, convolution=True) as scheme:
        tally = Tally()
        factors = balance.kernel_factors(matrix, taps, groups)
        codec, parts = encode_matrix(matrix, factors, scheme.params, hidden=False, high=high)
        with _uploaded(session, parts, scheme, groups, tally) as known:
            remote = RemoteKernel(session, pads, codec, known)
            session.release_when_forgotten(remote, [each.stored for each in known])
            return remote


@contextlib.contextmanager
def _uploaded(
    session: Session, parts: list[Fixed], scheme: Scheme, groups: int, tally: Tally
) -> Iterator[list[Known]]:
    """If set-up fails half way, the server is left with nothing."""
    known: list[Known] = []
    try:
        while parts:  # each is let go as soon as it is up
            known.append(upload_integers(session, parts.pop(0), scheme, groups))
        yield known
    except BaseException:
        session.release([each.stored for each in known])
        raise
    tally.lap("setup")
    session.meter.add(tally)
