"""Telling the person at the terminal what a run will cost and how far it is."""

from typing import Self

from rich.console import Console
from rich.progress import Progress, TaskID

from veilmul.finance import Watcher
from veilmul_common.sizes import size_text

_LONG_RUN_BYTES = 100 << 20


class Terminal(Watcher):
    """Writes to standard error. The bar is drawn on a terminal only."""

    def __init__(self, *, public: bool) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._bar = Progress(
            console=self._console, transient=True, disable=not self._console.is_terminal
        )
        self._task: TaskID = self._bar.add_task("Preparing", total=None)
        self._public = public
        self._advised = False

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def planned(self, rows: int, predicted_bytes: int) -> None:
        self._bar.reset(self._task, total=rows, description="Multiplying")
        if predicted_bytes >= _LONG_RUN_BYTES:
            self._console.print(f"About {size_text(predicted_bytes)} will cross the link.")

    def advanced(self, rows: int) -> None:
        self._bar.advance(self._task, rows)

    def outrun(self) -> None:
        if not self._advised:
            self._advised = True
            cheaper = "" if self._public else " --public-prices would move fewer bytes."
            self._console.print(f"At this size, --local would be quicker.{cheaper}")
