"""Private, verified linear algebra on an untrusted GPU server."""

from veilmul.client import Client, connect
from veilmul.embedded import local
from veilmul.matrix import Matrix
from veilmul.net.channel import Endpoint
from veilmul.net.status import ServerStatus
from veilmul.stats import Stats
from veilmul_common.errors import InputError, IntegrityError, UnavailableError, VeilmulError

__all__ = [
    "Client",
    "Endpoint",
    "InputError",
    "IntegrityError",
    "Matrix",
    "ServerStatus",
    "Stats",
    "UnavailableError",
    "VeilmulError",
    "connect",
    "local",
]
