"""What a session must let go of, also when it is forgotten rather than closed."""

import contextlib
import os
from collections.abc import Callable, Collection

from veilmul.net.link import Link
from veilmul.net.stored import UploadedMatrix
from veilmul.support.background import BackgroundThread
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.errors import IntegrityError, VeilmulError
from veilmul_common.protocol.wire import SERVICE

_RELEASE_SECONDS = 2  # a courtesy: the server expires what nobody uses


class Resources:
    """A session's links, uploads and thread. It has no reference to the session itself."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self.links: list[Link] = []
        self.uploads: set[UploadedMatrix] = set()
        self.background = BackgroundThread()
        self.failure: str | None = None
        self.stop_server: Callable[[], object] | None = None

    @property
    def forked(self) -> bool:
        """Whether this is a copy in a child process. The originals then belong to the parent."""
        return os.getpid() != self._process

    def halt(self, failed_check: IntegrityError) -> None:
        """Stop all requests, in every thread. What the server sees after a lie could inform it."""
        self.failure = self.failure or str(failed_check)
        for link in self.links:
            link.halt()

    def release(self, matrices: Collection[UploadedMatrix]) -> None:
        self.uploads.difference_update(matrices)
        self._tell_servers(matrices)
        for matrix in matrices:
            matrix.close()

    def end(self) -> None:
        if self.forked:
            return
        self.background.stop()
        matrices = list(self.uploads)
        for link in self.links:
            link.halt()
        self._tell_servers(matrices)
        for link in self.links:
            link.close()
        for matrix in matrices:
            matrix.close()
        if self.stop_server:
            self.stop_server()

    def _tell_servers(self, matrices: Collection[UploadedMatrix]) -> None:
        for link in self.links:
            if ids := [matrix.id for matrix in matrices if matrix.uploads[link]]:
                request = pb.ReleaseRequest(matrices=ids)
                with contextlib.suppress(VeilmulError):
                    link.call(f"{SERVICE}/Release", request, min(link.timeout, _RELEASE_SECONDS))
