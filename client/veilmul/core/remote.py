"""A float matrix on the server: encode, mask, send, unmask, check, decode, chunk by chunk."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from veilmul.accuracy.resolution import Resolution
from veilmul.core.costs import Costs
from veilmul.core.pad_servers import SessionPadServers
from veilmul.core.pool import CallPads, PadPool
from veilmul.core.scheme import Scheme
from veilmul.core.session import Session
from veilmul.net.pipeline import Job, Pipeline, Step, chunk_rows
from veilmul.net.requests import Requests
from veilmul.net.stored import StoredMatrix
from veilmul.secret.chunks import new_chunk
from veilmul.secret.convolution import ConvolutionProduct
from veilmul.secret.encoding import Codec
from veilmul.secret.matrices import MatrixSecrets
from veilmul.secret.product import MatrixProduct, Product
from veilmul.support.arguments import require_count
from veilmul.support.arrays import Rows
from veilmul.support.stats import Tally
from veilmul_common.arrays import Array, Bytes, Floats
from veilmul_common.errors import VeilmulError
from veilmul_common.protocol.shapes import rows_to_send
from veilmul_common.sizes import ceil_div

IntegerMatrices = Mapping[StoredMatrix, MatrixSecrets]
"""What stands for a float matrix on the server: one integer matrix, or in high precision two."""


class _Secrets(NamedTuple):
    """All that closing must drop. Each list has an entry for each integer matrix."""

    codec: Codec
    products: list[Product]
    pools: list[PadPool | None]
    resolution: Resolution | None


class RemoteMatrix:
    """A matrix on the server with its pads set up. Every feature's products go through one."""

    def __init__(
        self,
        session: Session,
        scheme: Scheme,
        codec: Codec,
        matrices: IntegerMatrices,
        resolution: Resolution | None = None,
    ) -> None:
        """Call this within `session.setting_up`. It may ask the server for hints."""
        self.scheme = scheme
        self._session = session
        self._stored = list(matrices)
        self._requests = [
            Requests(stored, scheme.shape, scheme.params, session.options.priority)
            for stored in matrices
        ]
        costs = Costs(scheme)
        self._row_bytes = max(costs.request_bytes, costs.reply_bytes) * max(codec.rows_per_row)
        products = [self._product(secrets) for secrets in matrices.values()]
        pools = [self._pool(stored, secrets) for stored, secrets in matrices.items()]
        self._secrets: _Secrets | None = _Secrets(codec, products, pools, resolution)
        # A kernel's upload belongs to its RemoteKernel, which has one of these for each geometry.
        owned = [] if scheme.shape.is_kernel else self._stored
        self._release = session.release_when_forgotten(self, owned)
        session.discard_at_close(self)

    def sent_rows(self, rows: int, batch: int = 0) -> int:
        return rows_to_send(self._session.level, rows, batch)

    def blank_result(self, rows: Rows, dtype: DTypeLike) -> Array:
        return self._session.results.empty(rows.count, self.scheme.shape.outputs, dtype)

    def multiply(self, rows: Rows, out: Array, batch: int = 0) -> None:
        """Fill `out` from rows that are finite and of the right width.

        `batch` is as for `rows_to_send`. If this raises, `out` must not be used.
        """
        session = self._session
        with session.guarded():
            secrets = self._open_secrets()
            if not rows.count:
                return
            row_units = np.empty(self.sent_rows(rows.count, batch))
            Pipeline(session.link, self._job(secrets, rows, out, row_units), session.meter).run()
        # Its time depends on the data, so it waits until the last reply is in.
        if secrets.resolution:
            secrets.resolution.mend(rows, row_units, out)

    def prepare(self, rows: int) -> None:
        require_count("rows", rows)
        self.prepare_sent(self.sent_rows(int(rows)))

    def prepare_sent(self, rows: int) -> None:
        """As `prepare`, for a count that has its filler rows in it already."""
        with self._session.guarded():
            secrets, tally = self._open_secrets(), Tally()
            for pool, times in zip(secrets.pools, secrets.codec.rows_per_row, strict=True):
                if pool:
                    pool.prepare(rows * times)
            tally.lap("pads")
            self._session.meter.add(tally)

    def discard(self) -> None:
        self._secrets = None

    def close(self) -> None:
        self.discard()
        self._release()

    def _product(self, secrets: MatrixSecrets) -> Product:
        shape, mask = self.scheme.shape, self._session.new_mask(self.scheme)
        if shape.geometry:
            return ConvolutionProduct(shape.geometry, mask, secrets)
        return MatrixProduct(shape, mask, secrets)

    def _pool(self, stored: StoredMatrix, secrets: MatrixSecrets) -> PadPool | None:
        session, shape, source = self._session, self.scheme.shape, self.scheme.pads
        maker = source.set_up(shape, secrets, SessionPadServers(session, self.scheme, stored))
        if maker is None:
            return None
        background = session.in_background if source.needs_dealer else None
        return PadPool(maker, shape, source.blocks(shape), session.budget, background)

    def _open_secrets(self) -> _Secrets:
        secrets = self._secrets
        if secrets is None:
            raise VeilmulError("the matrix is closed")
        return secrets

    def _job(self, secrets: _Secrets, rows: Rows, out: Array, row_units: Floats) -> Job:
        """It fills `out`, and `row_units`, which has a place for each row that is to be sent."""
        codec, total = secrets.codec, len(row_units)
        step = chunk_rows(total, self._row_bytes, hidden=self.scheme.shape.hidden)
        supplies = [
            CallPads(pool, total * times)
            for pool, times in zip(secrets.pools, codec.rows_per_row, strict=True)
        ]

        def begin(index: int, tally: Tally) -> Step:
            start, stop = index * step, min((index + 1) * step, total)
            x = rows.read(start, stop)
            chunk = new_chunk(x, codec, secrets.products)
            tally.lap("encode")
            counts = [len(x) * times for times in codec.rows_per_row]
            pads = [supply.take(count) for supply, count in zip(supplies, counts, strict=True)]
            tally.lap("pads")
            blanks = [each.for_server(n) for each, n in zip(self._requests, counts, strict=True)]
            masked = chunk.mask(pads, [values for _, values in blanks])
            tally.lap("mask")

            def finish(replies: list[Bytes], tally: Tally) -> None:
                target = out[start:stop]
                masked.unmask(replies, target)
                row_units[start:stop] = masked.row_units
                if index == 0:
                    tally.counts["calls"] += 1
                tally.counts["rows"] += len(target)
                tally.counts["products_checked"] += sum(counts)
                tally.lap("unmask")

            return Step([message for message, _ in blanks], self._stored, finish)

        return Job(ceil_div(total, step), step * self._row_bytes, begin)
