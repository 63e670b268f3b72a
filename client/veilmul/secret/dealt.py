"""Dealer pads: R from AES-256-CTR under a fresh key, and W·R from a second server.

The dealer gets only that key, and the first server only the masked rows. Whoever sees both sees the
data. A wrong W·R makes a wrong result, which the product's check catches.
"""

from collections.abc import Callable

import numpy as np

from veilmul.secret import entropy
from veilmul.secret.hiding import HidingKey
from veilmul.secret.pads import Pads, PadSource
from veilmul.secret.product import read_reply, stored_outputs
from veilmul_common import words
from veilmul_common.jit import Bytes
from veilmul_common.keystream import Keystream
from veilmul_common.params import Params


class DealerPads(PadSource):
    def __init__(
        self,
        deal: Callable[[bytes, int], Bytes],
        params: Params,
        hiding: HidingKey | None,
        outputs: int,
        inputs: int,
    ) -> None:
        """`deal(key, rows)` is the dealer's reply for that many rows of the key's words."""
        super().__init__(outputs, inputs)
        self._deal, self._params, self._hiding = deal, params, hiding
        returned = stored_outputs(outputs, hidden=hiding is not None)
        self.largest_block = PadSource(returned, inputs).largest_block

    def fill(self, pads: Pads) -> None:
        key, params = entropy.fresh_key(), self._params
        r = Keystream(key).words(pads.rows, self.inputs)
        reply, hidden = self._deal(key, pads.rows), self._hiding is not None
        raw = read_reply(reply, pads.rows, self.outputs, params.reply_bytes, hidden=hidden)
        if self._hiding:
            z = self._hiding.decrypt(raw, self._hiding.expect(r), exact=False)
        else:
            z = words.unpack(raw.reshape(-1), params.reply_bytes, pads.rows)
        pads.inputs[:, : self.inputs] = r
        np.right_shift(z, np.uint64(64 - params.word_bits), out=pads.outputs[:, : self.outputs])
