"""What a server sees of some rows: as inputs, as a matrix, or under one of the two weak masks."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from veilmul.audit.modes import Mode, Stage, params_of
from veilmul.audit.tap import Seen
from veilmul.secret import entropy
from veilmul_common.arrays import Array, Bytes, Words
from veilmul_common.protocol import words
from veilmul_common.protocol.keystream import Keystream


class ServerView(NamedTuple):
    """What a server got: each value at the top of a word, and the plaintext's bits."""

    words: Words
    plain_bits: int


Observer = Callable[[list[Array]], list[ServerView]]
"""Sends some batches, in separate calls of one client, and returns what arrived for each."""


def of_inputs(stage: Stage, mode: Mode) -> Observer:
    def observe(batches: list[Array]) -> list[ServerView]:
        views = []
        with stage.connect(mode) as client:
            w = np.ones((2, batches[0].shape[1]))
            matrix = client.upload(w, pads=mode.pads, precision="standard", input_scale=1)
            for batch in batches:
                rows = []
                # One message a call, so that the rows are recorded in order.
                for part in np.split(batch, range(16, len(batch), 16)):
                    with stage.server.recording() as seen:
                        matrix(part)
                    request, values = seen[-1]  # a retry or a restored matrix would come first
                    product = request.product
                    rows.append(_tops(values, product.word_bytes, product.rows)[: len(part)])
                views.append(ServerView(np.vstack(rows), params_of(matrix).plain_bits))
        return views

    return observe


def of_matrix(stage: Stage, level: int) -> Observer:
    def observe(matrices: list[Array]) -> list[ServerView]:
        views = []
        with stage.connect(Mode(level)) as client:
            for w in matrices:
                with stage.server.recording() as seen:
                    matrix = client.upload(
                        w, pads="precomputed", precision="standard", input_scale=1
                    )
                    matrix.close()
                # An entry is in the low bits of a visible word, and above a hidden one's guard.
                params, entries = params_of(matrix), stored_matrix(seen)[: len(w)]
                if not matrix.hidden:
                    entries = (entries.view(np.int64) >> (64 - 8 * params.matrix_bytes)).view(
                        np.uint64
                    )
                    entries <<= np.uint64(64 - params.plain_bits)
                views.append(ServerView(entries, params.plain_bits))
        return views

    return observe


def stored_matrix(seen: list[Seen], *, low_bytes: bool = False) -> Words:
    """The matrix that a recorded upload puts on the server, with each entry at the top of a word.

    Of a wider entry that is its top 64 bits, or with `low_bytes` its low 64.
    """
    parts = [(request.part, values) for request, values in seen if request.HasField("part")]
    first = parts[0][0]
    raw, row, column = np.empty((first.outputs, first.inputs, first.value_bytes), np.uint8), 0, 0
    for part, values in parts:
        block = raw[row : row + part.rows, column : column + part.columns]
        block[:] = (Keystream(part.seed).rows(1, block.size) if part.seed else values).reshape(
            block.shape
        )
        row = (row + part.rows) % first.outputs
        column += 0 if row else part.columns
    if low_bytes:
        raw = raw[:, :, :8]
    return _tops(raw.ravel(), raw.shape[2], first.outputs)


def _tops(values: Bytes, width: int, rows: int) -> Words:
    kept = values.reshape(-1, width)[:, -8:]
    return words.unpack(kept.ravel(), kept.shape[1], rows)


def weakened(plain: Observer, *, reused_pad: bool) -> Observer:
    """A control: what was really sent unmasked, times a secret α, and perhaps plus one pad."""

    def observe(batches: list[Array]) -> list[ServerView]:
        alpha, views = np.uint64(secrets.randbits(64) | 1), plain(batches)
        pad = entropy.uniform_words(1, batches[0].shape[1]) << np.uint64(64 - views[0].plain_bits)
        return [
            ServerView(view.words * alpha + pad * np.uint64(reused_pad), view.plain_bits)
            for view in views
        ]

    return observe
