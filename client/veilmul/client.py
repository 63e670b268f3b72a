"""Connecting to a server."""

import math
import os
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from veilmul import arrays
from veilmul.matrix import Matrix
from veilmul.net.channel import Endpoint, Pem
from veilmul.net.link import Link
from veilmul.net.status import ServerStatus, describe
from veilmul.remote import upload_matrix
from veilmul.scheme import PadChoice, Precision, require_choice
from veilmul.secret.keys import Keys
from veilmul.session import Session
from veilmul.stats import Stats
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.errors import InputError
from veilmul_common.network import Address
from veilmul_common.sizes import parse_size

Priority = Literal["urgent", "normal", "batch"]

_PRIORITIES = {
    "urgent": pb.PRIORITY_URGENT,
    "normal": pb.PRIORITY_NORMAL,
    "batch": pb.PRIORITY_BATCH,
}
_LONGEST_ID = 256


class Client:
    """A connection at one protection level. Get one from `connect` or `local`. Thread-safe."""

    def __init__(self, session: Session, hello: pb.DescribeRequest) -> None:
        self._session = session
        self._hello = hello

    @property
    def level(self) -> int:
        return self._session.level

    @property
    def address(self) -> str:
        return self._session.link.endpoint.address

    @property
    def stats(self) -> Stats:
        return self._session.meter.snapshot()

    @property
    def closed(self) -> bool:
        return self._session.closed

    def status(self) -> ServerStatus:
        """What the server says of itself just now."""
        with self._session.guarded():
            return describe(self._session.link, self._hello)

    def upload(
        self,
        w: ArrayLike,
        *,
        pads: PadChoice = "auto",
        precision: Precision = "auto",
        hide: bool = True,
        input_scale: ArrayLike | None = None,
    ) -> Matrix:
        """Put `w`, of shape (outputs, inputs), on the server. Later changes to `w` have no effect.

        Args:
            pads: "auto" takes lattice pads where they are cheaper and fit in memory.
            precision: "high" takes three products for about 1e-8 in place of 1e-4. "auto" takes
                it for float64 and integer matrices.
            hide: False declares the matrix public, which makes level 3 cheaper. Inputs are still
                masked. Below level 3 the server always sees the matrix.
            input_scale: each feature's typical size, or one number if they are all alike. Without
                it, a feature is taken to be as small as its weights are large. The server can
                read these sizes from a matrix that it sees and already knows.
        """
        self._session.refuse_if_closed()
        require_choice("pads", pads, PadChoice)
        require_choice("precision", precision, Precision)
        require_flag("hide", hide)
        array = arrays.as_array(w, "w")
        matrix = arrays.read_matrix(array)
        scale = (
            None if input_scale is None else arrays.read_input_scale(input_scale, matrix.shape[1])
        )
        high = precision == "high" or (precision == "auto" and matrix.dtype == np.float64)
        remote = upload_matrix(
            self._session, matrix, pads=pads, hide=hide, high=high, input_scale=scale
        )
        return Matrix(remote, array.dtype)

    def close(self) -> None:
        """Drop all pads, hints and hiding keys, and free this client's matrices on the server."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Client cannot be copied or pickled: connect again in each process")

    def __repr__(self) -> str:
        return f"Client({self.address!r}, level={self.level}{', closed' * self.closed})"


def connect(
    address: str,
    *,
    level: int = 3,
    ca: Pem | None = None,
    cert: Pem | tuple[Pem, Pem] | None = None,
    token: str | None = None,
    user: str | None = None,
    device: str | None = None,
    key: bytes | str | os.PathLike[str] | None = None,
    priority: Priority = "normal",
    timeout: float = 60.0,
    memory: int | str = "4 GiB",
    insecure: bool = False,
) -> Client:
    """Connect to a server, which is trusted with nothing: every product is checked.

    Args:
        address: "host:port".
        level: 1 hides `user` and `device`; 2 also hides inputs and results; 3 also hides uploaded
            matrices and exact row counts. Shapes, timing and the token are never hidden.
        ca: the certificates to trust, if not the usual public ones.
        cert: a client certificate: one PEM with chain and key, or the pair (chain, key).
        token: the tenant's bearer token.
        user, device: ids for the server's log.
        key: the 32-byte α key or its file. By default one is made in the configuration folder.
        timeout: seconds that a call may go without progress before `UnavailableError`.
        memory: the limit for hints and pads, in bytes or as text such as "512 MiB".
        insecure: no TLS. Allowed on loopback only.
    """
    if type(level) is not int or not 0 <= level <= 3:
        raise InputError(f"level= must be 0, 1, 2 or 3, got {level!r}")
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InputError(f"timeout= must be a positive number of seconds, got {timeout!r}")
    require_choice("priority", priority, Priority)
    require_flag("insecure", insecure)
    limit = parse_size(memory, "memory=")
    dialled = str(Address.parse(address))
    keys = Keys.load(key)
    hello = pb.DescribeRequest(
        user=_identity(keys, level, "user", user, dialled),
        device=_identity(keys, level, "device", device, dialled),
    )
    link = Link(Endpoint(dialled, ca, cert, token, insecure), timeout)
    session = Session(link, level, keys.alpha if level >= 2 else 1, _PRIORITIES[priority], limit)
    try:
        describe(link, hello)
    except BaseException:
        session.close()
        raise
    return Client(session, hello)


def require_flag(name: str, value: object) -> None:
    """Truthiness will not do: hide=None or insecure="false" would turn protection off."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name}= must be True or False, got {value!r}")


def _identity(keys: Keys, level: int, kind: str, name: str | None, address: str) -> bytes:
    if name is None:
        return b""
    if not isinstance(name, str) or len(name) > _LONGEST_ID:
        raise InputError(f"{kind}= must be text of at most {_LONGEST_ID} characters")
    return keys.pseudonym(kind, name, address) if level else name.encode(errors="replace")
