"""Reading a picture at a model's size, with a privacy weight for each patch."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from veilmul_common.attention.marks import Region, Weights, patch_weights
from veilmul_common.attention.recipe import ImageInput
from veilmul_common.errors import InputError
from veilmul_common.tables import printable

Pixels = NDArray[np.uint8]

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")


def read_image(
    path: Path, wanted: ImageInput, regions: Sequence[Region] = ()
) -> tuple[Pixels, Weights]:
    """Channels × size × size, and the weights."""
    picture = _opened(path).convert("L" if wanted.channels == 1 else "RGB")
    weights = patch_weights(*picture.size, wanted.size // wanted.patch, regions)
    # Before resizing, which would smear a region into the patches beside it.
    for region in regions:
        if region.strength == 1:
            right, bottom = min(region.right, picture.width), min(region.bottom, picture.height)
            picture.paste(0, (region.left, region.top, right, bottom))
    resized = picture.resize((wanted.size, wanted.size), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1), weights


def _opened(path: Path) -> Image.Image:
    try:
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_FORMATS) as stored,
        ):
            picture = ImageOps.exif_transpose(stored)
    except (
        OSError,
        ValueError,
        SyntaxError,
        Image.DecompressionBombError,
        Image.DecompressionBombWarning,
    ) as error:
        raise InputError(printable(f"cannot read the picture {path}: {error}")) from None
    if picture.mode.startswith("I;16"):  # converting would clip it to white
        return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode in ("I", "F"):
        raise InputError(f"{printable(path)}: save the picture with 8 or 16 bits a channel")
    if picture.has_transparency_data:
        return Image.alpha_composite(
            Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
        )
    return picture
