"""Words of 88 bits on a torch device, each as two int64: its low 32 bits, and the rest."""

import torch
from torch import Tensor

from veilmul_common.protocol.params import WIDE_BYTES

_LOW_BYTES = 4
_LOW_BITS = 8 * _LOW_BYTES
_LOW_MASK = (1 << _LOW_BITS) - 1


def limb_count(limb: torch.dtype) -> int:
    return (WIDE_BYTES + limb.itemsize - 1) // limb.itemsize


def offset_digits(raw: Tensor, limb: torch.dtype) -> Tensor:
    """The limbs of each word, with half of each limb's range added, as (limbs, rows, columns).

    Flipping their top bits takes that off again, and leaves signed digits of the word itself.
    """
    bits, count = 8 * limb.itemsize, limb_count(limb)
    offset = sum(1 << (bits * place + bits - 1) for place in range(count))
    halves = raw.new_zeros(2, *raw.shape[:2], 8)
    halves[0, ..., :_LOW_BYTES] = raw[..., :_LOW_BYTES]
    halves[1, ..., : WIDE_BYTES - _LOW_BYTES] = raw[..., _LOW_BYTES:]
    low, top = halves.view(torch.int64)
    low += offset & _LOW_MASK
    top += (low >> _LOW_BITS) + (offset >> _LOW_BITS) % (1 << 56)
    joined = torch.cat([halves[0, ..., :_LOW_BYTES], halves[1]], dim=2)
    return joined.view(limb)[..., :count].permute(2, 0, 1)


class WideSum:
    """A table of wide words, to which sums of limb products are added at their places."""

    def __init__(self, rows: int, columns: int, device: torch.device) -> None:
        self._halves = torch.zeros(2, rows, columns, dtype=torch.int64, device=device)

    def add(self, sums: Tensor, shift: int) -> None:
        """Add `sums` times 2^shift."""
        low, top = self._halves
        if shift >= _LOW_BITS:
            top.add_(sums, alpha=1 << (shift - _LOW_BITS))
        elif sums.element_size() == 4:
            low.add_(sums, alpha=1 << shift)  # below 2^56, and `carry` comes after every slab
        else:
            low.add_(sums & (_LOW_MASK >> shift), alpha=1 << shift)
            top += sums >> (_LOW_BITS - shift)

    def carry(self) -> None:
        low, top = self._halves
        top += low >> _LOW_BITS
        low &= _LOW_MASK

    def bytes(self) -> Tensor:
        """Of shape (rows, columns, 11), once all carries are made."""
        low, top = self._halves.unsqueeze(-1).view(torch.uint8)
        return torch.cat([low[..., :_LOW_BYTES], top[..., : WIDE_BYTES - _LOW_BYTES]], dim=2)
