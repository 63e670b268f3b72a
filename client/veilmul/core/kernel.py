"""A convolution kernel on the server."""

import threading

from veilmul.core.remote import IntegerMatrices, RemoteMatrix
from veilmul.core.scheme import Scheme
from veilmul.core.session import Session
from veilmul.secret.convolution import SampleCodec
from veilmul.secret.encoding import Codec
from veilmul_common.errors import VeilmulError
from veilmul_common.protocol.geometry import Geometry

_GEOMETRIES_KEPT = 4


class RemoteKernel:
    """A convolution kernel on the server. For each size of input it gives a `RemoteMatrix`."""

    def __init__(
        self, session: Session, scheme: Scheme, codec: Codec, matrices: IntegerMatrices
    ) -> None:
        self._session, self._scheme = session, scheme
        self._secrets: tuple[Codec, IntegerMatrices] | None = codec, matrices
        self._lock = threading.Lock()
        self._by_geometry: dict[Geometry, RemoteMatrix] = {}  # the one used last is last
        session.release_when_forgotten(self, list(matrices))
        session.discard_at_close(self)

    def at(self, geometry: Geometry) -> RemoteMatrix:
        self._session.refuse_if_closed()
        with self._lock:
            remote = self._by_geometry.pop(geometry, None) or self._set_up(geometry)
            self._by_geometry[geometry] = remote
            if len(self._by_geometry) > _GEOMETRIES_KEPT:
                del self._by_geometry[next(iter(self._by_geometry))]
            return remote

    def discard(self) -> None:
        self._secrets = None

    def _set_up(self, geometry: Geometry) -> RemoteMatrix:
        secrets, wanted = self._secrets, self._scheme.at(geometry)
        if secrets is None:
            raise VeilmulError("the client is closed")
        codec, matrices = secrets
        with self._session.setting_up(wanted.shape, wanted.pads.name, high=wanted.high) as scheme:
            return RemoteMatrix(self._session, scheme, SampleCodec(codec, geometry), matrices)
