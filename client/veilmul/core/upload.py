"""Putting a float matrix or convolution kernel on the server."""

import contextlib
from collections.abc import Iterator

from veilmul.accuracy.resolution import Resolution
from veilmul.core.kernel import RemoteKernel
from veilmul.core.remote import IntegerMatrices, RemoteMatrix
from veilmul.core.scheme import Scheme
from veilmul.core.session import Session
from veilmul.net.stored import StoredMatrix, UploadedMatrix
from veilmul.secret.encoding import encode_matrix
from veilmul.secret.matrices import MatrixSecrets
from veilmul.support.stats import Tally
from veilmul_common.arrays import Array, Fixed, Floats
from veilmul_common.protocol import balance
from veilmul_common.protocol.shapes import ProductShape


def upload_matrix(
    session: Session,
    matrix: Array,
    *,
    pads: str,
    hide: bool,
    high: bool,
    input_scale: Floats | None = None,
    watch_losses: bool = True,
) -> RemoteMatrix:
    """`matrix` is finite, contiguous and of floats."""
    outputs, inputs = matrix.shape
    shape = ProductShape(outputs, inputs, hidden=session.hides(hide))
    with session.setting_up(shape, pads, high=high) as scheme:
        tally = Tally()
        factors = balance.column_factors(matrix, input_scale)
        codec, parts = encode_matrix(matrix, factors, high=high)
        resolution = Resolution(matrix, codec) if watch_losses else None
        with _uploaded(session, parts, scheme, 1, tally) as matrices:
            return RemoteMatrix(session, scheme, codec, matrices, resolution)


def upload_kernel(
    session: Session, matrix: Array, taps: int, groups: int, *, pads: str, high: bool
) -> RemoteKernel:
    """`matrix` is a kernel in the order that `Geometry` describes. Kernels are never hidden."""
    outputs, inputs = matrix.shape
    shape = ProductShape(outputs, inputs, is_kernel=True)
    with session.setting_up(shape, pads, high=high) as scheme:
        tally = Tally()
        factors = balance.kernel_factors(matrix, taps, groups)
        codec, parts = encode_matrix(matrix, factors, high=high)
        with _uploaded(session, parts, scheme, groups, tally) as matrices:
            return RemoteKernel(session, scheme, codec, matrices)


@contextlib.contextmanager
def _uploaded(
    session: Session, parts: list[Fixed], scheme: Scheme, groups: int, tally: Tally
) -> Iterator[IntegerMatrices]:
    """If set-up fails half way, the server is left with nothing."""
    matrices: dict[StoredMatrix, MatrixSecrets] = {}
    try:
        while parts:  # each is let go as soon as it is ready to send
            uploaded, secrets = _ready_to_send(parts.pop(0), scheme, groups)
            matrices[uploaded] = secrets
            session.store(uploaded, at_dealer_too=scheme.pads.needs_dealer)
        yield matrices
    except BaseException:
        session.release(list(matrices))
        raise
    tally.lap("setup")
    session.meter.add(tally)


def _ready_to_send(
    integers: Fixed, scheme: Scheme, groups: int
) -> tuple[UploadedMatrix, MatrixSecrets]:
    shape, source, params = scheme.shape, scheme.pads, scheme.params
    secrets = MatrixSecrets(
        shape.outputs, shape.inputs, groups, params, for_pads=source.needs_word_check
    )
    blocks = secrets.upload(integers, keep=source.keeps_matrix)
    return UploadedMatrix(shape.reply_words, shape.inputs, params.matrix_bytes, blocks), secrets
