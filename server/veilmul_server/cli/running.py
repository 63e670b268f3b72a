"""A server's life as a process."""

import os
import resource
import signal
import time
from collections.abc import Callable

from veilmul_server.runtime import logs
from veilmul_server.settings import ServerSettings

_MOST_FILES = 1 << 16


def serve_until_signalled(settings: ServerSettings) -> None:
    """SIGTERM or Ctrl-C drains. During start-up, or a second time, it ends the process at once."""
    _on_signal(lambda: os._exit(0))
    logs.configure(settings.log_level)
    # Connections and spilled matrices take a descriptor each, and the usual soft limit is 1024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_FILES)), hard))
    from veilmul_server.server import Server  # brings torch, which takes seconds

    server = Server(settings)
    signalled: list[bool] = []  # not an Event, whose lock the interrupted thread might hold
    _on_signal(lambda: signalled.append(True))
    server.announce()
    while not signalled:
        time.sleep(0.1)
    _on_signal(lambda: os._exit(1))
    server.drain()


def _on_signal(action: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: action())
