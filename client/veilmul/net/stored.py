"""An integer matrix on a server, and the means to put it back if the server loses it."""

import hashlib
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable

from veilmul.net.link import Link, MatrixMissing, Stream
from veilmul.support.stats import Tally
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.errors import IntegrityError, UnavailableError, VeilmulError
from veilmul_common.protocol import wire

_PARTS_IN_FLIGHT = 8
_IN_MEMORY_BYTES = 1 << 20


class StoredMatrix:
    """An integer matrix on a server. Unless it was uploaded, it is part of a hosted model."""

    def __init__(self, digest: bytes) -> None:
        self.id = digest
        self.uploads: Counter[Link] = Counter()

    def upload(self, stream: Stream, tally: Tally, *, seen_uploads: int) -> bool:
        """Send the matrix, or return False if another thread has since `seen_uploads`."""
        raise UnavailableError(f"{stream.link.endpoint.address} does not host this model")


class UploadedMatrix(StoredMatrix):
    """A matrix that the client sends. Its very bytes are kept, in a nameless temporary file.

    They are what the server sees, so they hold no secret. A hidden matrix must be restored from
    them: a second encryption under the same secrets would give it away.
    """

    def __init__(
        self, outputs: int, inputs: int, value_bytes: int, parts: Iterable[wire.MatrixBlock]
    ) -> None:
        self._spool = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._lengths: list[int] = []
        self._lock = threading.Lock()
        digest = hashlib.sha256()
        try:
            for part in parts:
                shape = pb.MatrixPart(
                    outputs=outputs, inputs=inputs, value_bytes=value_bytes,
                    rows=part.rows, columns=part.columns, seed=part.seed,
                )  # fmt: skip
                message = wire.frame(part.values, pb.Request(part=shape))
                digest.update(message)
                self._lengths.append(self._spool.write(message))
            self._spool.flush()
        except OSError as error:
            raise VeilmulError(
                f"cannot keep a copy of the upload in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space there, or point TMPDIR elsewhere."
            ) from None
        super().__init__(digest.digest())

    def upload(self, stream: Stream, tally: Tally, *, seen_uploads: int) -> bool:
        with self._lock:
            if self.uploads[stream.link] != seen_uploads:
                return False
            if self._spool.closed:
                raise VeilmulError("the matrix was closed during the call")
            self._spool.seek(0)
            try:
                for length in self._lengths:
                    stream.send(self._spool.read(length), tally)
                    if stream.unanswered == _PARTS_IN_FLIGHT:
                        stream.receive(tally, may_be_empty=True)
                while stream.unanswered:
                    stream.receive(tally, may_be_empty=True)
            except MatrixMissing:
                raise IntegrityError(
                    "the server answered an upload as if it were a product"
                ) from None
            self.uploads[stream.link] += 1
            return True

    def close(self) -> None:
        with self._lock:
            self._spool.close()
