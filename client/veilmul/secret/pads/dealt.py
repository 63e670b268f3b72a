"""Dealer pads: R from AES-256-CTR under a fresh key, and W·R from a second server.

The dealer gets only that key, and the first server only the masked rows. Whoever sees both sees the
data. A wrong W·R makes a wrong result, which the product's check catches.
"""

import numpy as np

from veilmul.secret import entropy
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

    def blocks(self, shape: ProductShape) -> BlockSizes:
        return BlockSizes(rows_in_a_block(max(shape.reply_words, shape.inputs)))

    def costs(self, shape: ProductShape) -> PadCosts:
        reply = shape.reply_words * self.params(hidden=shape.hidden).reply_bytes
        return PadCosts(setup_bytes=shape.upload_bytes, row_bytes=reply)

    def set_up(self, shape: ProductShape, secrets: MatrixSecrets, servers: PadServers) -> PadMaker:
        params, hiding = self.params(hidden=shape.hidden), secrets.hiding
        row_bytes, spare_bits = self.costs(shape).row_bytes, np.uint64(64 - params.word_bits)

        def make(pads: Pads) -> None:
            key = entropy.fresh_key()
            r = Keystream(key).words(pads.rows, shape.inputs)
            reply = reply_rows(servers.deal(key, pads.rows), pads.rows, row_bytes)
            if hiding:
                z = hiding.decrypt(reply, hiding.expect(r), exact=False)
            else:
                z = words.unpack(reply.reshape(-1), params.reply_bytes, pads.rows)
            pads.inputs[:, : shape.inputs] = r
            np.right_shift(z, spare_bits, out=pads.outputs[:, : shape.outputs])

        return make
