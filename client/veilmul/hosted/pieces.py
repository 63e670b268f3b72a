"""Reading a model's pieces from a server. Each is proved against the root before it is used."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from veilmul.core.session import Session
from veilmul.net import retries
from veilmul.net.link import parse
from veilmul_common import merkle
from veilmul_common import models_pb2 as pb
from veilmul_common.arrays import Bytes
from veilmul_common.errors import IntegrityError
from veilmul_common.models.manifest import MODELS_SERVICE, Piece, require

_IN_FLIGHT = 4


class Pieces:
    """A reader of one model's pieces, which proves each against the root."""

    def __init__(self, session: Session, root: bytes) -> None:
        self._session, self._root = session, root

    def read(self, key: str) -> Bytes:
        session, request = self._session, pb.PieceRequest(root=self._root, key=key)
        with session.guarded():
            reply = retries.call(session.link, f"{MODELS_SERVICE}/Read", request, session.meter)
            values, piece = parse(reply, pb.Piece)
            proof = (merkle.ProofStep(step.bit, step.sibling) for step in piece.proof)
            try:
                merkle.verify(self._root, key, values.data, proof)
            except IntegrityError as error:
                raise IntegrityError(
                    f"the model was changed under its root: {error}. A deliberate update is "
                    "published with a new root, which client.model(name, root=...) accepts."
                ) from None
        return values

    def stream(self, pieces: Iterable[Piece]) -> Iterator[Bytes]:
        """In order, with only a few in memory."""

        def read_whole(piece: Piece) -> Bytes:
            values = self.read(piece.key)
            require(values.size == piece.stop - piece.start, f"{piece.key} has the wrong size")
            return values

        coming: deque[Future[Bytes]] = deque()
        with ThreadPoolExecutor(_IN_FLIGHT) as pool:
            for piece in pieces:
                coming.append(pool.submit(read_whole, piece))
                if len(coming) == _IN_FLIGHT:
                    yield coming.popleft().result()
            while coming:
                yield coming.popleft().result()
