"""Keeping gRPC and `fork` from hanging each other."""

import functools
import os

import grpc

from veilmul_common.errors import VeilmulError

FORK_ADVICE = 'start workers with "spawn" or "forkserver", or fork them before the first connection'


def claim_grpc() -> None:
    """Before opening a channel. A fork inherits gRPC's locks and pollers but not its threads."""
    if _start_grpc()[0] != os.getpid():
        raise VeilmulError(f"gRPC can hang in a fork of a process that has used it: {FORK_ADVICE}")


@functools.cache
def _start_grpc() -> tuple[int, grpc.Channel]:
    """The process that gRPC runs in, and a channel that is never connected and never closed.

    After its last channel gRPC shuts down in the background, and a fork meanwhile can deadlock.
    """
    return os.getpid(), grpc.insecure_channel("dns:///localhost:0")
