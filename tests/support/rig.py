"""What the tests of operating a server share: its real command, raw streams and a held engine."""

import contextlib
import http.client
import json
import os
import queue
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import veilmul
from support.harness import shared_engine
from veilmul.net.stored import UploadedMatrix
from veilmul.secret.product import MatrixProduct
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.protocol import wire
from veilmul_server.cli.setup_files import create_deployment
from veilmul_server.identity.tenants import Tenants

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
PATIENCE = 60
# Below the ports that the kernel hands out, or a listener on port 0 might take one before its use.
# Each is given once, and test runs side by side start at different places.
_SPARE_PORTS = iter(range(20_000 + os.getpid() % 100 * 100, 32_000))


def until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def run(*command, status=0, **options):
    done = subprocess.run([*map(str, command)], text=True, capture_output=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def pinned(constraints=ROOT / "constraints.txt"):
    """An environment in which pip takes only the pinned releases, also to build a package."""
    names = "PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"
    return os.environ | dict.fromkeys(names, constraints.as_uri())


def tool(name):
    """A program that `.ci/run` installs, so that nothing is skipped there."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed; see .ci/run")


def free_port():
    for port in _SPARE_PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def tenants_with_tokens(**allowances):
    tenants = Tenants()
    return tenants, {name: tenants.add_token(name, **own) for name, own in allowances.items()}


def metric(server, name, **labels):
    return server.metrics.registry.get_sample_value(f"veilmul_{name}", labels)


class Deployment:
    """The files that `init` makes."""

    def __init__(self, folder):
        self.token = create_deployment(folder, ["localhost"], 7443, "acme", client_cert=False)
        self.config, self.ca = folder / "server.toml", folder / "ca.pem"

    def serve(self, *flags, port=0, **options):
        flags = "--config", self.config, "--listen", f"127.0.0.1:{port}", *flags
        return Process(BIN / "veilmul-server", *flags, **options)

    def connect(self, address, **options):
        return veilmul.connect(address, ca=self.ca, token=self.token, **options)


class Process:
    """A running server command, and its log."""

    def __init__(self, *command, **options):
        self.popen = subprocess.Popen([*map(str, command)], stderr=-1, text=True, **options)
        self.lines = []
        self._reader = threading.Thread(target=self.lines.extend, args=[self.popen.stderr])
        self._reader.start()

    def logged(self, message):
        def find():
            alive = self._reader.is_alive()
            found = [line for line in list(self.lines) if f'"message": "{message}"' in line]
            assert found or alive, "".join(self.lines)
            return found and json.loads(found[0])

        return until(find, 3 * PATIENCE)

    @property
    def address(self):
        return self.logged("serving")["address"]

    def wait(self):
        status = self.popen.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.kill()
        self.wait()


class RawStream:
    """A Compute stream with none of the SDK's retries."""

    def __init__(self, address, token=None, timeout=PATIENCE):
        self._channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._outbox = queue.SimpleQueue()
        metadata = [("authorization", f"Bearer {token}")] if token else []
        compute = self._channel.stream_stream(f"/{wire.SERVICE}/Compute")
        self.call = compute(iter(self._outbox.get, None), timeout, metadata)

    def send(self, message):
        self._outbox.put(message)

    def ask(self, message):
        self.send(message)
        return self.reply()

    def reply(self):
        return pb.Reply.FromString(next(self.call))

    def refusal(self, message=None):
        with pytest.raises(grpc.RpcError) as refused:
            self.ask(message) if message else self.reply()
        return refused.value.code()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._outbox.put(None)
        self._channel.close()


class Filled:
    """The requests for a matrix of one-byte values that are all `value`, in two parts."""

    def __init__(self, value=1, outputs=2, inputs=2):
        self.inputs = inputs
        half = np.full((outputs // 2, inputs), value, np.uint64)
        part = pb.MatrixPart(
            outputs=outputs, inputs=inputs, value_bytes=1, rows=len(half), columns=inputs
        )
        self.part = wire.frame(half.astype(np.uint8).ravel(), pb.Request(part=part))
        with contextlib.closing(
            UploadedMatrix(outputs, inputs, 1, [wire.MatrixBlock.of(half, 1)] * 2)
        ) as stored:
            self.id = stored.id

    def upload(self, stream):
        stream.ask(self.part)
        stream.ask(self.part)
        return self

    def product(self, word=1, rows=1, priority=pb.PRIORITY_NORMAL):
        product = pb.Product(
            matrix=self.id, rows=rows, word_bytes=8, reply_bytes=8, priority=priority
        )
        words = np.full(rows * self.inputs, word, np.uint64)
        return wire.frame(words.view(np.uint8), pb.Request(product=product))


def words_of(reply):
    return set(np.frombuffer(reply.values, np.uint64).tolist())


class WatchedEngine:
    """The real engine. It notes each product's rows by their first bytes, and can be held."""

    def __init__(self):
        self._engine = shared_engine()
        self.batches = []
        self.free = threading.Event()
        self.free.set()
        self.before_product = lambda values: None

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def multiply(self, operand, values, reply_bytes):
        self.batches.append(values[:, 0, 0].tolist())
        assert self.free.wait(PATIENCE)
        self.before_product(values)
        return self._engine.multiply(operand, values, reply_bytes)


class HeldRows:
    """Holds a job after its first chunk, so that a test can act in the middle of it."""

    def __init__(self, monkeypatch):
        self.reached, self.resume = threading.Event(), threading.Event()
        unmask = MatrixProduct.unmask_floats

        def held(*arguments):
            self.reached.set()
            assert self.resume.wait(3 * PATIENCE)
            return unmask(*arguments)

        monkeypatch.setattr(MatrixProduct, "unmask_floats", held)


def scrape(address):
    connection = http.client.HTTPConnection(address, timeout=30)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {
        (sample.name.removeprefix("veilmul_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
