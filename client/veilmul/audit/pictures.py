"""A photograph through the protocol: what the server sees, and what a slightly wrong key gives."""

from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from skimage import data, metrics

from veilmul.audit import observers
from veilmul.audit.modes import Claim, Mode, Stage
from veilmul.secret.masking import Mask
from veilmul_common.jit import Array, Bytes, Floats, Words

_MODE = Mode(2, "lattice")
_UNCORRELATED = 0.02  # ten deviations of chance
_ALIKE = 0.99  # in SSIM, where 1 is the same picture


class Picture(NamedTuple):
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
    remove, misread = Mask.remove, []
    with stage.connect(_MODE) as client:
        matrix = client.upload(rotation, pads=_MODE.pads, precision="standard", input_scale=1)
        alpha = client._session.alpha
        wrong = Mask(matrix._remote.scheme.params, (alpha + alpha // 1000) | 1)

        def remove_twice(
            mask: Mask, z: Bytes, pads: Words, r: Words, y: Array, *rest: Any
        ) -> Words:
            misread.append(np.empty(y.shape, np.int64))
            remove(wrong, z, pads, r, misread[-1])
            return remove(mask, z, pads, r, y, *rest)

        with mock.patch.object(Mask, "remove", remove_twice):
            rotated = np.vstack([matrix(rows) for rows in np.split(image, 16)])
    return rotated @ rotation, np.vstack(misread) @ rotation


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
