"""Precomputed pads: R from AES-256-CTR under a fresh key, and W·R by the client's own product."""

import numpy as np

from veilmul.secret import entropy
from veilmul.secret.matrices import MatrixSecrets
from veilmul.secret.pads.source import BlockSizes, PadCosts, PadServers, PadSource
from veilmul.secret.pads.stock import PadMaker, Pads
from veilmul_common.protocol.keystream import Keystream
from veilmul_common.protocol.shapes import ProductShape
from veilmul_common.ring import convolutions, matrices


class PrecomputedPads(PadSource):
    """The source that needs no help. It costs more than computing locally, but can work ahead."""

    name = "precomputed"
    keeps_matrix = True

    def blocks(self, shape: ProductShape) -> BlockSizes:
        sizes = super().blocks(shape)
        # Convolving many samples together saves nothing, so none is made ahead.
        return sizes._replace(most_ahead=1) if shape.is_kernel else sizes

    def costs(self, shape: ProductShape) -> PadCosts:
        # A hidden matrix's noise takes three limbs more, where the weights take two.
        limbs = 5 if shape.hidden else 2
        return PadCosts(row_multiplications=shape.multiplications * limbs // 2)

    def set_up(self, shape: ProductShape, secrets: MatrixSecrets, servers: PadServers) -> PadMaker:
        w, noise, params = secrets.integers, secrets.noise, self.params(hidden=shape.hidden)
        assert w is not None

        def make(pads: Pads) -> None:
            Keystream(entropy.fresh_key()).fill(pads.inputs)
            r = pads.inputs[:, : shape.inputs]
            if shape.geometry:
                product = convolutions.convolve(w, r, params.plain_bits, shape.geometry)
            else:
                product = matrices.multiply(w, r, params.plain_bits)
            if noise is not None:  # W̃ = 2^h·W + E
                product <<= np.uint64(params.matrix_guard_bits)
                product += matrices.multiply(noise, r, params.word_bits)
            pads.outputs[:, : shape.outputs] = product

        return make
