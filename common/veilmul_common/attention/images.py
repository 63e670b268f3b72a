"""Reading a picture at a model's size, with a privacy weight for each patch."""

import contextlib
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from veilmul_common.attention.marks import Region, Weights, patch_weights
from veilmul_common.attention.recipe import ImageInput
from veilmul_common.errors import InputError
from veilmul_common.text import printable

Pixels = NDArray[np.uint8]

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITE_IS_ZERO = 0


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
        # Given a name, Pillow maps a grey TIFF into memory, and scrambles it if it is turned.
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            stored = Image.open(file, formats=_FORMATS)
            # The further frames of a camera's JPEG (MPO) are previews and depth maps.
            if getattr(stored, "is_animated", False) and stored.format != "MPO":
                raise ValueError("it has several pages or frames. Save one alone")
            stored.load()
            turn = _turn(stored)
            picture = _eight_bits(stored)
            return picture if turn is None else picture.transpose(turn)
    except UnidentifiedImageError:
        cause = f"it is damaged, or is none of {', '.join(_FORMATS)}"
    except (
        OSError,
        ValueError,
        SyntaxError,
        Image.DecompressionBombError,
        Image.DecompressionBombWarning,
    ) as error:
        cause = getattr(error, "strerror", None) or str(error)
    except (TypeError, EOFError, IndexError, struct.error):  # from looking for a second frame
        cause = "it is damaged"
    raise InputError(printable(f"cannot read the picture {path}: {cause}"))


def _turn(stored: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also writes the other tags back, and fails on a mistyped one."""
    with contextlib.suppress(SyntaxError):  # viewers, too, pass over tags that they cannot read
        return _TURNS.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _eight_bits(stored: Image.Image) -> Image.Image:
    """In a mode that converts to grey and to RGB, with white behind what is transparent."""
    if stored.mode.startswith("I;16"):  # converting would clip it to white
        values = (np.asarray(stored) >> 8).astype(np.uint8)
        tags = getattr(stored, "tag_v2", {})
        is_negative = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
        return Image.fromarray(~values if is_negative else values)  # Pillow flips only 8 bits
    if stored.mode in ("I", "F"):
        raise ValueError("save it with 8 or 16 bits a channel")
    if stored.has_transparency_data:
        white = Image.new("RGBA", stored.size, "white")
        return Image.alpha_composite(white, stored.convert("RGBA"))
    return stored.convert("RGB") if stored.mode == "LAB" else stored
