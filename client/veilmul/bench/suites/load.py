"""The server under many clients: urgency, fair shares, merging, and what one process carries.

Each client has a TLS connection of its own and sends random words, which is all that a server sees
of masked ones. They do no masking, so that the figures are the server's.
"""

import contextlib
import dataclasses
import hashlib
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np

from veilmul.bench.harness import Bench, ResultTable, Row
from veilmul.net import retries
from veilmul.net.link import Link
from veilmul.net.requests import Requests
from veilmul.net.stored import UploadedMatrix
from veilmul.support.stats import Meter, Tally
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.protocol.params import MATRIX_NORM, VISIBLE_LATTICE, VISIBLE_VALUE_BYTES
from veilmul_common.protocol.shapes import ProductShape
from veilmul_common.protocol.wire import MatrixBlock

_PART_ROWS = 64
_BULK_ROWS = 32


class _Clients(NamedTuple):
    """So many alike, each sending its next call `pause` seconds after a reply."""

    number: int
    rows: int
    priority: pb.Priority = pb.PRIORITY_NORMAL
    tenant: int = 0
    pause: float = 0.0


class _Seen(NamedTuple):
    """How long each of a group's calls took, and for how long they were counted."""

    clients: _Clients
    took: list[float]
    seconds: float

    @property
    def rows_a_second(self) -> float:
        return len(self.took) * self.clients.rows / self.seconds

    def quantile(self, share: float) -> float | None:
        return float(np.quantile(self.took, share)) if self.took else None


class _Rig:
    """A server with two equal tenants, and one square matrix."""

    def __init__(self, bench: Bench, policy: str, width: int) -> None:
        token = secrets.token_urlsafe()
        other = {"name": "other", "token_hashes": [hashlib.sha256(token.encode()).hexdigest()]}
        server = self._server = bench.start_server(
            "veilmul_server.bench.load", policy=policy, other_tenants=[other]
        )
        self._quick = bench.quick
        self._endpoints = [server.endpoint, dataclasses.replace(server.endpoint, token=token)]
        self.width = 64 if bench.quick else width
        self._random = np.random.default_rng(0)
        spread, shape = int(MATRIX_NORM / width**0.5), (_PART_ROWS, self.width)
        parts = (
            MatrixBlock.of(self._random.integers(-spread, spread, shape), VISIBLE_VALUE_BYTES)
            for _ in range(self.width // _PART_ROWS)
        )
        self._matrix = UploadedMatrix(self.width, self.width, VISIBLE_VALUE_BYTES, parts)
        self._uploaded: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._matrix.close()
        self._server.stop()

    def drive(self, seconds: float, *groups: _Clients) -> list[_Seen]:
        seconds, settling = (0.5, 0.1) if self._quick else (seconds, 1.5)
        with contextlib.ExitStack() as stack:
            links = [[self._link(group, stack) for _ in range(group.number)] for group in groups]
            pool = stack.enter_context(ThreadPoolExecutor(sum(map(len, links))))
            start = time.perf_counter() + settling
            running = [
                [pool.submit(self._call, link, group, start, start + seconds) for link in own]
                for group, own in zip(groups, links, strict=True)
            ]
            return [
                _Seen(group, [took for client in own for took in client.result()], seconds)
                for group, own in zip(groups, running, strict=True)
            ]

    def _link(self, group: _Clients, stack: contextlib.ExitStack) -> Link:
        link = stack.enter_context(contextlib.closing(Link(self._endpoints[group.tenant], 600)))
        if group.tenant not in self._uploaded:
            retries.upload(link, self._matrix, Meter())
            self._uploaded.add(group.tenant)
        return link

    def _call(self, link: Link, group: _Clients, start: float, end: float) -> list[float]:
        shape = ProductShape(self.width, self.width)
        requests = Requests(self._matrix, shape, VISIBLE_LATTICE, group.priority)
        message, words = requests.for_server(group.rows)
        words[:] = self._random.integers(0, 256, words.shape, np.uint8)
        tally, took = Tally(), list[float]()
        with link.stream() as stream:
            while (sent := time.perf_counter()) < end:
                stream.send(message, tally)
                stream.receive(tally)
                if start <= (now := time.perf_counter()) <= end:
                    took.append(now - sent)
                time.sleep(group.pause * self._random.uniform(0, 2))
        return took


def run(bench: Bench) -> Iterator[ResultTable]:
    bulk = _Clients(32, _BULK_ROWS, pb.PRIORITY_BATCH)
    urgent = _Clients(4, 1, pb.PRIORITY_URGENT, tenant=1, pause=0.2)
    few, many = _Clients(4, _BULK_ROWS), _Clients(16, _BULK_ROWS, tenant=1)
    with _Rig(bench, "first-come", 4096) as rig:
        _, queued = rig.drive(15, bulk, urgent)
        shares = [_shares("first come, first served", *rig.drive(5, few, many))]
    with _Rig(bench, "fair", 4096) as rig:
        _, overtaking = rig.drive(15, bulk, urgent)
        for greedy in (many, many._replace(rows=2 * _BULK_ROWS)):
            shares.append(_shares("Veilmul", *rig.drive(8, few, greedy)))
        capacity = _capacity(rig)
    with _Rig(bench, "unmerged", 16384) as rig:
        (alone,) = rig.drive(6, _Clients(16, 1))
    with _Rig(bench, "fair", 16384) as rig:
        (merged,) = rig.drive(6, _Clients(16, 1))
    with _Rig(bench, "fair", 256) as rig:
        capacity = _capacity(rig) + capacity
    yield ResultTable(
        "Load: urgency",
        "Four clients send urgent one-row calls while 32 keep the device full with batch chunks "
        f"of {_BULK_ROWS} rows, at width 4096.",
        [
            {"policy": policy, "calls": len(seen.took), **_delays(seen)}
            for policy, seen in (("first come, first served", queued), ("Veilmul", overtaking))
        ],
    )
    yield ResultTable(
        "Load: shares",
        f"Two equal tenants at width 4096: a modest one with 4 streams of {_BULK_ROWS}-row chunks, "
        "and a greedy one with 16. Device time is what is shared, and larger chunks do more in it.",
        shares,
    )
    yield ResultTable(
        "Load: merging",
        "Sixteen clients send one-row calls on one matrix of width 16384.",
        [
            {"policy": policy, "calls_a_second": seen.rows_a_second, **_delays(seen)}
            for policy, seen in (("unmerged", alone), ("Veilmul", merged))
        ],
    )
    note = "One server process, whose clients call without a pause. Traffic is both ways together."
    yield ResultTable("Load: capacity", note, capacity)


def _capacity(rig: _Rig) -> list[Row]:
    row_bits = 8 * rig.width * (VISIBLE_LATTICE.word_bytes + VISIBLE_LATTICE.reply_bytes)
    groups = [_Clients(1, 1), _Clients(16, 1), _Clients(128, 1), _Clients(4, 128)]
    return [
        {
            "width": rig.width,
            "clients": seen.clients.number,
            "rows_a_call": seen.clients.rows,
            "rows_a_second": seen.rows_a_second,
            **_delays(seen),
            "Mbit_a_second": seen.rows_a_second * row_bits / 1e6,
        }
        for group in groups
        for seen in rig.drive(2.5, group)
    ]


def _delays(seen: _Seen) -> Row:
    return {"median_s": seen.quantile(0.5), "p99_s": seen.quantile(0.99)}


def _shares(policy: str, modest: _Seen, greedy: _Seen) -> Row:
    total = modest.rows_a_second + greedy.rows_a_second
    return {
        "policy": policy,
        "greedy_rows_a_chunk": greedy.clients.rows,
        "modest_rows_a_second": modest.rows_a_second,
        "greedy_rows_a_second": greedy.rows_a_second,
        "modest_share": modest.rows_a_second / total if total else None,
    }
