"""A photograph through the protocol: what the server sees, and what a slightly wrong key gives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from skimage import data, metrics

from veilmul.audit import observers
from veilmul.audit.modes import Claim, Mode, Stage
from veilmul.core.scheme import Scheme
from veilmul.core.session import Session
from veilmul.secret.encoding import Codec
from veilmul.secret.masking import Mask
from veilmul_common.arrays import Array, Bytes, Floats, Words
from veilmul_common.protocol.params import Params

_MODE = Mode(2, "lattice")
_UNCORRELATED = 0.02  # ten deviations of chance
_ALIKE = 0.99  # in SSIM, where 1 is the same picture


class Picture(NamedTuple):
    """One image in the audit's report, with its likeness to the original."""

    title: str
    values: Floats
    """From 0 to 1."""
    psnr: float | None = None
    ssim: float | None = None


def photograph(stage: Stage, random: np.random.Generator) -> tuple[list[Picture], list[Claim]]:
    original = data.camera() / 255
    plain, masked = (
        observers.of_inputs(stage, mode)([original])[0] for mode in (Mode(0), Mode(3, "lattice"))
    )
    recovered, misread = _round_trip(stage, original, random)
    shown = {
        "Sent at level 0": _stretched(plain.words.view(np.int64)),
        "Sent at level 3": _stretched(masked.words.view(np.int64)),
        "Recovered": recovered.clip(0, 1),
        "With a key off by 0.1%": _stretched(misread),
    }
    pictures = [
        Picture("Original", original),
        *(_scored(*item, original) for item in shown.items()),
    ]
    _, _, at_level_3, right_key, wrong_key = pictures

    def unrelated(picture: Picture) -> bool:
        # SSIM will not do here: it gives credit to any noise that is grey enough.
        correlation = float(np.corrcoef(picture.values.ravel(), original.ravel())[0, 1])
        return abs(correlation) < _UNCORRELATED

    return pictures, [
        Claim("What the server sees of a photograph is unrelated to it", unrelated(at_level_3)),
        Claim(f"The client recovers it with SSIM over {_ALIKE}", (right_key.ssim or 0) > _ALIKE),
        Claim("What a key that is off by 0.1% recovers is unrelated to it", unrelated(wrong_key)),
    ]


def _round_trip(stage: Stage, image: Floats, random: np.random.Generator) -> tuple[Floats, Floats]:
    """The server rotates the rows, and they are rotated back here: with the right α and another."""
    rotation = np.linalg.qr(random.standard_normal((image.shape[1],) * 2))[0]
    misread: list[Array] = []

    class Misreading(Session):
        def new_mask(self, scheme: Scheme) -> Mask:
            alpha = self.options.keys.alpha
            return _TwoReadings(scheme.params, alpha, scheme.shape.outputs, misread.append)

    with stage.connect_with(Misreading, _MODE) as client:
        matrix = client.upload(rotation, pads=_MODE.pads, precision="standard", input_scale=1)
        rotated = np.vstack([matrix(rows) for rows in np.split(image, 16)])
    return rotated @ rotation, np.vstack(misread) @ rotation


class _TwoReadings(Mask):
    """A real mask, which also reports what each reply would have given with a slightly wrong α."""

    def __init__(
        self, params: Params, alpha: int, outputs: int, report: Callable[[Array], None]
    ) -> None:
        super().__init__(params, alpha, outputs)
        self._wrong, self._report = Mask(params, (alpha + alpha // 1000) | 1, outputs), report

    def remove_to_floats(
        self, z: Bytes, pads: Words, r: Words, codec: Codec, row_units: Floats, out: Array
    ) -> Words:
        self._report(self._wrong.remove(z, pads, r)[0])
        return super().remove_to_floats(z, pads, r, codec, row_units, out)


def _stretched(values: Array) -> Floats:
    values = values.astype(np.float64)
    return (values - values.min()) / np.ptp(values)


def _scored(title: str, values: Floats, original: Floats) -> Picture:
    psnr = metrics.peak_signal_noise_ratio(original, values, data_range=1)
    return Picture(
        title,
        values,
        float(psnr),
        float(metrics.structural_similarity(original, values, data_range=1)),
    )
