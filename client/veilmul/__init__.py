"""Private, verified linear algebra on an untrusted GPU server."""

from veilmul.client import Client, connect
from veilmul.embedded import local
from veilmul.hosted.listing import ModelInfo
from veilmul.hosted.pins import ModelChangedError
from veilmul.matrix import Matrix
from veilmul.net.channel import Endpoint
from veilmul.net.status import ServerStatus
from veilmul.support.stats import Stats
from veilmul_common.errors import InputError, IntegrityError, UnavailableError, VeilmulError
from veilmul_common.models.manifest import UnsafeModelError

__all__ = [
    "Client",
    "Endpoint",
    "InputError",
    "IntegrityError",
    "Matrix",
    "ModelChangedError",
    "ModelInfo",
    "ServerStatus",
    "Stats",
    "UnavailableError",
    "UnsafeModelError",
    "VeilmulError",
    "connect",
    "local",
]
