"""Dealer pads: R from AES-256-CTR under a fresh key, and W·R from a second server.

The dealer gets only that key, and the first server only the masked rows. Whoever sees both sees the
data. Its reply is checked on arrival, as a hint is, and not only through the result.
"""

import numpy as np

from veilmul.secret import entropy
from veilmul.secret.convolution import SampleWordCheck
from veilmul.secret.freivalds import Check
from veilmul.secret.matrices import MatrixSecrets
from veilmul.secret.pads.source import BlockSizes, PadCosts, PadServers, PadSource, rows_in_a_block
from veilmul.secret.pads.stock import PadMaker, Pads
from veilmul_common.protocol import words
from veilmul_common.protocol.keystream import Keystream
from veilmul_common.protocol.shapes import ProductShape
from veilmul_common.protocol.wire import reply_rows


class DealerPads(PadSource):
    """The source that asks a second server, and so leaves the client the least to do."""

    name = "dealer"
    needs_dealer = True
    needs_word_check = True

    def blocks(self, shape: ProductShape) -> BlockSizes:
        return BlockSizes(rows_in_a_block(max(shape.reply_words, shape.inputs)))

    def costs(self, shape: ProductShape) -> PadCosts:
        params = self.params(hidden=shape.hidden)
        reply = shape.reply_words * params.reply_bytes
        return PadCosts(setup_bytes=shape.upload_bytes(params), row_bytes=reply)

    def set_up(self, shape: ProductShape, secrets: MatrixSecrets, servers: PadServers) -> PadMaker:
        params, row_bytes = self.params(hidden=shape.hidden), self.costs(shape).row_bytes
        hiding = secrets.hiding
        check: Check | SampleWordCheck | None = secrets.word_check
        if secrets.word_check and shape.geometry:
            check = SampleWordCheck(secrets.word_check, shape.geometry)

        def make(pads: Pads) -> None:
            key = entropy.fresh_key()
            r = Keystream(key).words(pads.rows, shape.inputs)
            reply = reply_rows(servers.deal(key, pads.rows), pads.rows, row_bytes)
            if hiding:
                z = hiding.decrypt_for_pads(reply, r.view(np.uint8), exact=False)
            else:
                assert check is not None
                z = words.unpack(reply.reshape(-1), params.reply_bytes, pads.rows)
                z >>= np.uint64(64 - params.word_bits)
                check.verify(r, z, params.word_bits, "a dealer's product")
            pads.inputs[:, : shape.inputs], pads.outputs[:, : shape.outputs] = r, z

        return make
