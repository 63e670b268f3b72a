"""A real server in a child process, for trying Veilmul out and for tests."""

import contextlib
import json
import os
import subprocess
import sys
from typing import Any, Self

from veilmul.client import Client, connect, session_of
from veilmul.net.channel import Endpoint
from veilmul.support.arguments import require_flag
from veilmul_common.errors import InputError, UnavailableError
from veilmul_common.extras import require_extra


class EmbeddedServer:
    """A server in a child process.

    On loopback, with TLS and a token made for the occasion. It ends when this process does.
    """

    def __init__(self, module: str = "veilmul_server.embedded", /, **settings: Any) -> None:
        require_extra("server", "a local server", UnavailableError)
        # Settings meant for a deployed server must not reach this one. Its idle threads sleep,
        # because spinning ones would take the client's cores.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("VEILMUL_")}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"OMP_WAIT_POLICY": "PASSIVE", **environment},
            start_new_session=True,  # Ctrl-C is for the client
        )
        try:
            line = self.process.stdout.readline() if self.process.stdout else b""
            if not line:
                raise UnavailableError("the local server did not start; its error is printed above")
            ready = json.loads(line)
        except BaseException:
            self.stop()
            raise
        self.endpoint = Endpoint(ready["address"], ready["ca"].encode(), token=ready["token"])

    def connect(self, **options: Any) -> Client:
        return connect(**{**vars(self.endpoint), **options})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()


def local(
    *, dealer: bool = False, models: str | os.PathLike[str] | None = None, **options: Any
) -> Client:
    """Start a server in a child process and connect to it. Closing the client stops it.

    Args:
        dealer: also start a second server to deal pads. It is for trying that out: a real dealer
            has another operator.
        models: a folder of model bundles to host.
        options: those of `connect`, except the ones that say how to reach a server.
    """
    if taken := options.keys() & {"address", "ca", "cert", "token", "insecure"}:
        raise InputError(f"local() makes its own connection, so it takes no {min(taken)}=")
    require_flag("dealer", dealer)
    if models is not None and not os.path.isdir(models):  # noqa: PTH112
        raise InputError(f"models= must be a folder of bundles, and {models} is not a folder")
    settings = {} if models is None else {"models": os.fspath(models)}
    with contextlib.ExitStack() as servers:
        server = servers.enter_context(EmbeddedServer(**settings))
        second = servers.enter_context(EmbeddedServer(**settings)).endpoint if dealer else None
        client = server.connect(dealer=second, **options)
        session_of(client).own_server(servers.pop_all().close)
    return client
