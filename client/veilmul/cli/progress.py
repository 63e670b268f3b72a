"""Telling the person at the terminal what a run will cost and how far it is."""

import contextlib
import sys
from collections.abc import Callable

from veilmul.finance import Watcher
from veilmul.support.progress import progress
from veilmul_common.sizes import size_text

_LONG_RUN_BYTES = 100 << 20


class Terminal(Watcher, contextlib.ExitStack):
    """A `Watcher` that writes to standard error. Leaving it takes the bar away."""

    def __init__(self, *, public: bool) -> None:
        super().__init__()
        self._public = public
        self._advised = False
        self._advance: Callable[[float], None] = lambda _: None

    def uploading(self, predicted_bytes: int) -> None:
        self.close()
        if predicted_bytes >= _LONG_RUN_BYTES:
            print(f"About {size_text(predicted_bytes)} will cross the link.", file=sys.stderr)

    def planned(self, rows: int) -> None:
        self.close()
        self._advance = self.enter_context(progress("Multiplying", rows))

    def advanced(self, rows: int) -> None:
        self._advance(rows)

    def outrun(self) -> None:
        if not self._advised:
            self._advised = True
            cheaper = "" if self._public else " --public-prices would move fewer bytes."
            print(f"At this size, --local would be quicker.{cheaper}", file=sys.stderr)
