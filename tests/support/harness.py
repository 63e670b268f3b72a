"""A real server over real gRPC, with a tap that can record or falsify what passes."""

import functools
from typing import NamedTuple

import grpc
import numpy as np

import veilmul
from veilmul.secret.pads.lattice import LatticePads
from veilmul.secret.pads.precomputed import PrecomputedPads
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.protocol import wire
from veilmul_server.engine.selftest import choose_engine
from veilmul_server.server import Server
from veilmul_server.settings import ServerSettings

# Every way that a product can run: (level, pads).
MODES = [
    (0, "auto"),
    (1, "auto"),
    (2, "lattice"),
    (2, "precomputed"),
    (3, "lattice"),
    (3, "precomputed"),
]

shared_engine = functools.cache(choose_engine)


class Seen(NamedTuple):
    request: pb.Request
    values: np.ndarray
    message: bytes


class Tap(grpc.ServerInterceptor):
    """`on_request(seen, context)` may give other bytes; `on_reply(seen, reply)` the replies."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.recording = False
        self.seen = []
        self.everything = []
        self.on_request = self.on_reply = None

    def record(self):
        self.recording, self.seen, self.everything = True, [], []

    @property
    def products(self):
        return [seen for seen in self.seen if seen.request.HasField("product")]

    @property
    def parts(self):
        return [seen for seen in self.seen if seen.request.HasField("part")]

    def falsify(self, change):
        """Pass each product's reply, as rows of bytes, through `change(rows, seen)`."""

        def on_reply(seen, reply):
            if not seen.request.HasField("product"):
                return [reply]
            rows = wire.unframe(reply, pb.Reply)[0].reshape(seen.request.product.rows, -1).copy()
            changed = change(rows, seen)
            return [wire.frame(np.ascontiguousarray(rows if changed is None else changed).ravel())]

        self.on_reply = on_reply

    def intercept_service(self, continuation, details):
        handler = continuation(details)
        if self.recording:
            self.everything.append(repr(details.invocation_metadata).encode())
        if handler is None or not details.method.startswith(f"/{wire.SERVICE}/"):
            return handler
        if handler.stream_stream:
            return handler._replace(stream_stream=functools.partial(self._stream, handler))
        if handler.unary_unary:
            return handler._replace(unary_unary=functools.partial(self._unary, handler))
        return handler

    def _unary(self, handler, message, context):
        if self.recording:
            self.everything.append(message)
        return handler.unary_unary(message, context)

    def _stream(self, handler, messages, context):
        latest = []

        def watched():
            for message in messages:
                if self.recording or self.on_request or self.on_reply:
                    values, request = wire.unframe(message, pb.Request)
                    latest[:] = [Seen(request, values, message)]
                if self.recording:
                    self.seen.append(latest[0])
                    self.everything.append(message)
                yield (self.on_request and self.on_request(latest[0], context)) or message

        for reply in handler.stream_stream(watched(), context):
            replies = self.on_reply(latest[0], reply) if self.on_reply else [reply]
            if replies is None:
                return
            yield from replies


class TappedServer(Server):
    def __init__(self, engine=None, policy=None, tenants=None, tap=None, **settings):
        self.tap = tap or Tap()
        super().__init__(
            ServerSettings(**{"listen": "127.0.0.1:0", "insecure": True, **settings}),
            engine=engine or shared_engine(),
            policy=policy,
            tenants=tenants,
            interceptors=(self.tap,),
        )

    def connect(self, **options):
        return veilmul.connect(self.address, insecure=True, **options)


def gaussian(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


def relative_error(found, wanted):
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
    assert found.shape == wanted.shape
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def uniformity(data):
    """The worst chi-squared score, in deviations, over the byte positions of a word."""
    scores = []
    for column in np.asarray(data).T:
        counts = np.bincount(column, minlength=256)
        chi_squared = ((counts - counts.mean()) ** 2).sum() / counts.mean()
        scores.append(abs(chi_squared - 255) / np.sqrt(2 * 255))
    return max(scores)


def sent_words(products):
    """Each product's words, at the top of a uint64. Of a wide one, that is its top 64 bits."""
    for seen in products:
        product = seen.request.product
        raw = seen.values.reshape(product.rows, -1, product.word_bytes)
        yield np.pad(raw, ((0, 0), (0, 0), (8, 0)))[..., -8:].copy().view("u8")[..., 0]


def assert_no_pad_twice(products, rows):
    """On zero inputs the words are the pads. Noise reaches only the low bits, so those are cut."""
    pads = np.vstack(list(sent_words(products)))[:, :4] >> np.uint64(40)
    assert len(pads) >= rows
    assert len(np.unique(pads, axis=0)) == len(pads)


def forbid_own_pads(monkeypatch):
    """With a dealer, the client multiplies by no matrix and makes no hint."""
    for source in (LatticePads, PrecomputedPads):
        monkeypatch.setattr(source, "set_up", None)


def listed_root(client, name):
    """The server's own word, which is good enough where the test has published the model itself."""
    return next((model.root for model in client.models() if model.name == name), None)


def listed_model(client, name, **options):
    return client.model(name, root=listed_root(client, name), **options)
