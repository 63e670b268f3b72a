"""Feeds mutated messages, programs and bundles to both sides, under a memory cap.

Run by test_fuzz.py in a process of its own. Anything but a clean refusal ends it with an error.
"""

import contextlib
import logging
import resource
import sys
import tempfile
from pathlib import Path

import grpc
import numpy as np
import psutil
import torch
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

import veilmul
from support import zoo
from support.harness import TappedServer, listed_model
from veilmul_common import models_pb2
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.models.assembly import assemble, read_tensors, tensor_message
from veilmul_common.models.manifest import MODELS_SERVICE, blobs, read_manifest
from veilmul_common.models.operations import OPERATIONS
from veilmul_common.protocol import wire
from veilmul_server.hosting.bundle import FILES, Bundle
from veilmul_server.hosting.publish import make_bundle

rng = np.random.default_rng(0)
EDGES = [
    0,
    1,
    2,
    3,
    5,
    7,
    8,
    64,
    4096,
    2**16,
    2**20,
    2**31 - 1,
    2**32 - 1,
    2**40,
    2**63 - 1,
    -1,
    -9,
]
MEMORY = 64 << 20


def pick(options):
    return options[rng.integers(len(options))]


def mutate_bytes(data):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        # Headers are at the two ends of a message.
        at = pick([rng.integers(len(data) + 1), rng.integers(12), len(data) - rng.integers(60)])
        data[max(at, 0) : max(at, 0) + pick([0, 1, 1, 1, 9, len(data)])] = rng.bytes(
            pick([0, 1, 1, 4])
        )
    return bytes(data)


def places(message):
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if not field.message_type:
            yield message, field
        elif field.message_type.GetOptions().map_entry:
            yield from (place for item in value.values() for place in places(item))
        elif field.is_repeated:
            yield from (place for item in value for place in places(item))
        elif message.HasField(field.name):
            yield from places(value)


def mutate_fields(original):
    """Still well-formed, so that it gets past protobuf to our own checks."""
    message = type(original).FromString(original.SerializeToString())
    every = list(places(message))
    for _ in range(rng.integers(1, 3)):
        owner, field = pick(every)
        new = {
            FieldDescriptor.TYPE_STRING: pick([*OPERATIONS, "", "\x1b[2J", "{}"]),
            FieldDescriptor.TYPE_BYTES: rng.bytes(pick([0, 1, 32])),
            FieldDescriptor.TYPE_DOUBLE: pick([0.0, -1.0, 1e308, float("nan")]),
            FieldDescriptor.TYPE_BOOL: bool(rng.integers(2)),
        }.get(field.type, pick(EDGES))
        with contextlib.suppress(ValueError):  # out of the field's range
            if field.is_repeated:
                at = rng.integers(len(getattr(owner, field.name)) + 1)
                getattr(owner, field.name)[at : at + 1] = [new] * pick([0, 1, 1, 1])
            else:
                setattr(owner, field.name, new)
    return message


def requests_to_the_server(host, bundle, rounds):
    with host.connect(level=2) as client:
        host.tap.record()
        kept = client.upload(np.ones((3, 5), "f4")), listed_model(client, "tagger")
        kept[0](np.ones(5))
        kept[1](**zoo.Tagger.inputs(1, 2))
        honest = [wire.unframe(seen.message, pb.Request) for seen in host.tap.seen]
        host.tap.reset()
        inputs = [tensor_message(*item) for item in zoo.Tagger.inputs(1, 2).items()]
        run = models_pb2.RunRequest(root=bundle.root, inputs=inputs)
        piece = models_pb2.PieceRequest(root=bundle.root, key="matrix.0/0")
        with veilmul.Endpoint(host.address, insecure=True).open() as channel:
            compute = channel.stream_stream(f"/{wire.SERVICE}/Compute")
            for _ in range(rounds):
                values, request = pick(honest)
                framed = pick(
                    [
                        mutate_bytes(wire.frame(values, request)),
                        wire.frame(values, mutate_fields(request)),
                    ]
                )
                with contextlib.suppress(grpc.RpcError):
                    list(compute(iter([framed]), timeout=60))
                method, message = pick([("Run", run), ("Read", piece)])
                data = pick(
                    [
                        mutate_bytes(message.SerializeToString()),
                        mutate_fields(message).SerializeToString(),
                    ]
                )
                with contextlib.suppress(grpc.RpcError):
                    channel.unary_unary(f"/{MODELS_SERVICE}/{method}")(data, timeout=60)
        assert kept[0](np.ones(5)).round().tolist() == [5] * 3


def replies_to_the_client(host, rounds):
    for _ in range(rounds):
        host.tap.reset()
        with host.connect(level=2, timeout=5) as client, contextlib.suppress(veilmul.VeilmulError):
            matrix = client.upload(np.ones((3, 5), "f4"))
            host.tap.on_reply = lambda _, reply: [mutate_bytes(reply)]
            assert matrix(np.ones(5)).round(3).tolist() == [5] * 3
    host.tap.reset()


def manifests(bundle, inputs, rounds):
    for _ in range(rounds):
        honest = bundle.manifest
        data = pick(
            [
                mutate_bytes(honest.SerializeToString()),
                *[mutate_fields(honest).SerializeToString()] * 3,
            ]
        )
        with contextlib.suppress(veilmul.VeilmulError):
            manifest = read_manifest(data, MEMORY)
            sizes = {
                name: parts[-1].stop if parts else 0 for name, parts in blobs(manifest).items()
            }
            tensors = read_tensors(
                manifest, lambda name, sizes=sizes: np.zeros(sizes[name], np.uint8)
            )
            weights = {
                name: torch.zeros(1).expand(tuple(weight.shape))
                for matrix in manifest.matrices
                for weight in matrix.weights
                for name in weight.names
            }
            assemble(manifest, tensors, weights, MEMORY)(**inputs)


def bundle_files(folder, root, rounds):
    for _ in range(rounds):
        path = folder / pick(FILES)
        whole = path.read_bytes()
        path.write_bytes(mutate_bytes(whole))
        with contextlib.suppress(veilmul.VeilmulError):
            assert Bundle.read(folder).root == root
        path.write_bytes(whole)


class NoServerErrors(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.records = []

    def emit(self, record):
        self.records.append(self.format(record))


def main(rounds):
    errors = NoServerErrors()
    logging.getLogger().addHandler(errors)
    with tempfile.TemporaryDirectory() as scratch:
        models, spare = Path(scratch, "models"), Path(scratch, "spare")
        tagger, small = (
            zoo.publish(zoo.tagger(), models / "tagger"),
            zoo.publish(zoo.small(), spare),
        )
        llama = make_bundle(zoo.language("llama"), "test")
        with TappedServer(models=models, host_memory="256 MiB", disk_space="256 MiB") as host:
            requests_to_the_server(host, tagger, 5)  # starts the threads, which take address space
            cap = psutil.Process().memory_info().data + (1 << 30)
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
            requests_to_the_server(host, tagger, rounds)
            replies_to_the_client(host, rounds // 2)
        manifests(tagger, zoo.Tagger.inputs(2, 3), rounds)
        manifests(llama, {"input_ids": torch.ones(1, 3, dtype=torch.long)}, rounds // 2)
        bundle_files(spare, small.root, rounds)
    for _ in range(10 * rounds):
        with contextlib.suppress(DecodeError):
            wire.unframe(
                mutate_bytes(wire.frame(np.ones(200, np.uint8), pb.Reply(missing=True))), pb.Reply
            )
    assert not errors.records, errors.records[0]


if __name__ == "__main__":
    main(int(sys.argv[1]))
