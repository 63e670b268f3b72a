"""Choosing each matrix's pads, within what is left of the client's memory."""

import copy
from collections.abc import Sequence
from typing import Self

from veilmul.core.costs import Costs
from veilmul.core.scheme import Scheme
from veilmul.secret.pads.source import PadSource
from veilmul.support.budget import MemoryBudget
from veilmul_common.errors import InputError
from veilmul_common.protocol.params import Params
from veilmul_common.protocol.shapes import ProductShape
from veilmul_common.sizes import size_text

_KEPT_FOR_PADS = 1 / 5  # of the budget: what must be left over for memory to count as spare


class SchemePlanner:
    """A forecast of the client's memory, from which each choice of a scheme takes its share.

    Nothing is allocated, so a whole model can be planned before any of it is uploaded.
    """

    def __init__(
        self, sources: Sequence[PadSource], budget: MemoryBudget, *, has_dealer: bool
    ) -> None:
        """`sources` are in the order that "auto" tries them."""
        self._sources = sources
        self._has_dealer = has_dealer
        self._limit = budget.limit
        self._shared: dict[tuple[PadSource, Params], int] = {}  # as the choices so far leave it
        self.left = budget.beside_hints

    def choose(self, shape: ProductShape, pads: str = "auto", *, high: bool = False) -> Scheme:
        """The scheme with the named pads, or else, as for "auto", the first that suits."""
        named = next((source for source in self._sources if source.name == pads), None)
        if named and named.needs_dealer and not self._has_dealer:
            raise InputError(f'pads="{pads}" needs a client that was connected with dealer=')
        if named and named.supports(shape):
            return self._take(Scheme(shape, named, high))
        schemes = (Scheme(shape, source, high) for source in self._sources)
        return self._take(next(filter(self._suits, schemes)))

    def trial(self) -> Self:
        """A copy, whose choices take nothing from this one."""
        twin = copy.copy(self)
        twin._shared = dict(self._shared)
        return twin

    def _suits(self, scheme: Scheme) -> bool:
        source, shape = scheme.pads, scheme.shape
        if not source.supports(shape) or (source.needs_dealer and not self._has_dealer):
            return False
        to_spare = self._needs(scheme) <= self.left - _KEPT_FOR_PADS * self._limit
        return source.suits(shape, memory_to_spare=to_spare)

    def _needs(self, scheme: Scheme) -> int:
        costs = Costs(scheme)
        return costs.own_memory + max(0, costs.shared_memory - self._shared_with(scheme))

    def _shared_with(self, scheme: Scheme) -> int:
        held = scheme.pads.shared_memory(scheme.shape)
        return self._shared.setdefault((scheme.pads, scheme.params), held)

    def _take(self, scheme: Scheme) -> Scheme:
        needed, source, shape = self._needs(scheme), scheme.pads, scheme.shape
        if needed > self.left:
            raise InputError(
                f"{source.name} pads for {shape.outputs:,} outputs and {shape.inputs:,} inputs "
                f"need {size_text(needed)}, and memory= leaves {size_text(self.left)}. "
                "Raise it, or close other matrices."
            )
        self.left -= needed
        shared = max(self._shared_with(scheme), Costs(scheme).shared_memory)
        self._shared[source, scheme.params] = shared
        return scheme
