"""Connecting to a server."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from veilmul.core.scheme import Precision
from veilmul.core.session import Session, SessionOptions
from veilmul.core.upload import upload_matrix
from veilmul.hosted.listing import ModelInfo, list_models
from veilmul.matrix import Matrix
from veilmul.net.channel import Endpoint, Pem
from veilmul.net.status import ServerStatus, describe
from veilmul.offload.options import Options, Placement
from veilmul.secret.keys import Keys
from veilmul.secret.pads.catalog import PadChoice
from veilmul.support import arrays
from veilmul.support.arguments import require_choice, require_count, require_flag
from veilmul.support.stats import Stats
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.errors import InputError
from veilmul_common.extras import require_extra
from veilmul_common.protocol.network import Address
from veilmul_common.sizes import parse_size

if TYPE_CHECKING:
    import torch

    from veilmul.offload.plan import Plan

_Module = TypeVar("_Module", bound="torch.nn.Module")

Priority = Literal["urgent", "normal", "batch"]

_PRIORITIES = {
    "urgent": pb.PRIORITY_URGENT,
    "normal": pb.PRIORITY_NORMAL,
    "batch": pb.PRIORITY_BATCH,
}
_LONGEST_ID = 256
_ONE_DEPLOYMENT = (
    "the dealer and the server are one deployment. Whoever sees both sees the data, so the dealer "
    "must be run by another operator."
)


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
            pads: "auto" takes the dealer if there is one, else lattice pads where they are cheaper
                and fit in memory, else precomputed ones.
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

    def offload(
        self,
        module: "_Module",
        example: object = None,
        *,
        placement: Placement = "auto",
        hide: bool = True,
        pads: PadChoice = "auto",
        precision: Precision = "auto",
        keep_local: Sequence[str] = (),
        drop: Sequence[str] = (),
        fuse: bool = True,
    ) -> "_Module":
        """A copy of `module` that is called as before, with its linear layers on the server.

        A weight that requires gradients stays local. A module in eval mode whose weights all still
        require them, as after loading, is taken to be for inference, and its copy is frozen.

        Args:
            example: an input (a tensor, a tuple of arguments or a dict of keywords). A local run
                on it finds the layers that can go as one, and the weights that must stay.
            placement: "auto" sends all but the plainly wasteful layers, "all" all that can go, and
                "fastest" those that are measured to be quicker on the server.
            hide: False declares the weights public. At level 3 convolutions go only then.
            pads, precision: as for `upload`, for every layer.
            keep_local: names of submodules to leave on the client; `*` is a wildcard.
            drop: names of activations to remove, so that more layers merge. This changes the
                model, so it needs `example`, and the change is reported in a warning.
            fuse: False sends each layer by itself.
        """
        from veilmul.offload.convert import offload

        options = Options(placement, hide, pads, precision, keep_local, drop, fuse)
        return offload(self._session, module, example, options)

    def plan(self, module: "torch.nn.Module", example: object, **options: Any) -> "Plan":
        """Print and return what `offload` would do with these options, and the predicted cost."""
        from veilmul.offload.plan import make_plan

        plan = make_plan(self._session, module, example, Options(**options))
        print(plan)
        return plan

    def models(self) -> list[ModelInfo]:
        """What the server hosts."""
        return list_models(self._session, self._session.link)

    def model(
        self,
        name: str,
        *,
        root: str | None = None,
        pads: PadChoice = "auto",
        unchecked: bool = False,
    ) -> Any:
        """A hosted model, as a torch module. Its linear layers run masked and checked.

        The module also has `root`, `assets` (files by name) and, for text, `tokenizer`.

        Args:
            root: the Merkle root that its publisher gave you, which becomes the pin for this
                address. Levels 2 and 3 need it unless there is a pin, or the server is `local`.
            unchecked: run all of it on the server, in one round trip, and take the server's word
                for the result. The server sees the inputs, so levels 2 and 3 refuse this.
        """
        require_choice("pads", pads, PadChoice)
        require_flag("unchecked", unchecked)
        if unchecked and self.level >= 2:
            raise InputError(
                f"unchecked=True shows the server your inputs; level {self.level} forbids it"
            )
        require_extra("torch", "a hosted model")
        from veilmul.hosted.loading import load_model

        return load_model(self._session, name, root, pads, unchecked=unchecked)

    def prepare(self, model: "torch.nn.Module", example: object, calls: int = 1) -> None:
        """Make the pads for `calls` calls of an offloaded or hosted model on such an input."""
        from veilmul.offload.rehearsal import prepare

        require_count("calls", calls)
        prepare(model, example, calls)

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
        state = ", closed" if self.closed else ""
        return f"Client({self.address!r}, level={self.level}{state})"


def session_of(client: Client) -> Session:
    """The state behind a client, for the parts of Veilmul that are built on it."""
    return client._session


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
    dealer: str | Endpoint | None = None,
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
        dealer: a second server, run by another operator, that makes the pads. An address is dialled
            with the same TLS settings and no token; an `Endpoint` has its own.
        priority: how urgent this client's calls are, up to the tenant's allowance.
        timeout: seconds that a call may go without progress before `UnavailableError`.
        memory: the limit for hints and pads, in bytes or as text such as "512 MiB".
        insecure: no TLS. Allowed on loopback only.
    """
    if type(level) is not int or not 0 <= level <= 3:
        raise InputError(f"level= must be 0, 1, 2 or 3, got {level!r}")
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InputError(f"timeout= must be a positive number of seconds, got {timeout!r}")
    require_choice("priority", priority, Priority)
    limit = parse_size(memory, "memory=")
    dialled = str(Address.parse(address))
    keys = Keys.load(key)
    hello = pb.DescribeRequest(
        user=_identity(keys, level, "user", user, dialled),
        device=_identity(keys, level, "device", device, dialled),
    )
    endpoint = Endpoint(dialled, ca, cert, token, insecure)
    dealer_endpoint = _dealer_endpoint(dealer, endpoint)
    session = Session(
        SessionOptions(
            endpoint, dealer_endpoint, level, keys, _PRIORITIES[priority], timeout, limit
        )
    )
    try:
        server = describe(session.link, hello)
        if session.dealer:
            dealer_status = describe(session.dealer, pb.DescribeRequest())
            if dealer_status.deployment == server.deployment:
                raise InputError(_ONE_DEPLOYMENT)
    except BaseException:
        session.close()
        raise
    return Client(session, hello)


def _dealer_endpoint(dealer: str | Endpoint | None, server: Endpoint) -> Endpoint | None:
    if dealer is None:
        return None
    if not isinstance(dealer, Endpoint):
        # Never the token: with it, the dealer could act as this tenant on the server.
        dealer = dataclasses.replace(server, address=dealer, token=None)
    if Address.parse(dealer.address) == Address.parse(server.address):
        raise InputError(_ONE_DEPLOYMENT)
    return dealer


def _identity(keys: Keys, level: int, kind: str, name: str | None, address: str) -> bytes:
    if name is None:
        return b""
    if not isinstance(name, str) or len(name) > _LONGEST_ID:
        raise InputError(f"{kind}= must be text of at most {_LONGEST_ID} characters")
    return keys.pseudonym(kind, name, address) if level else name.encode(errors="replace")
