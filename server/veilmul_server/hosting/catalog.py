"""The bundles in a folder, kept up to date."""

import logging
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from veilmul_common.errors import VeilmulError
from veilmul_common.models.manifest import matrix_id, require_model_name
from veilmul_common.protocol.params import VISIBLE_VALUE_BYTES
from veilmul_server.hosting.bundle import FILES, Bundle
from veilmul_server.runtime.logs import fields
from veilmul_server.storage.store import Store

_log = logging.getLogger(__name__)


class Catalog:
    """The bundles in a folder. A broken one is logged and left out, and stops no other."""

    def __init__(self, folder: Path | None, store: Store) -> None:
        self._folder = folder
        self.store = store
        self._lock = threading.Lock()
        self._stamps: dict[str, object] = {}
        self.bundles: dict[str, Bundle] = {}
        self.watchers: list[Callable[[Collection[Bundle]], None]] = []  # told after each refresh
        self.refresh()

    def refresh(self) -> None:
        self._read_folder()
        for watcher in self.watchers:
            watcher(self.bundles.values())

    def _read_folder(self) -> None:
        with self._lock:
            folders = sorted(self._folder.glob("[!.]*/")) if self._folder else []
            stamps = {folder.name: _stamp(folder) for folder in folders}
            if stamps == self._stamps:
                return
            bundles = {}
            for folder in folders:
                unchanged = stamps[folder.name] == self._stamps.get(folder.name)
                if bundle := self.bundles.get(folder.name) if unchanged else _load(folder):
                    bundles[folder.name] = bundle
            self.store.host({
                matrix_id(bundle.root, index): bundle.blobs[f"matrix.{index}"].reshape(
                    shape.outputs, shape.inputs, VISIBLE_VALUE_BYTES
                )
                for bundle in bundles.values()
                for index, shape in enumerate(bundle.shapes)
            })  # fmt: skip
            self._stamps, self.bundles = dict(stamps), bundles

    def find(self, root: bytes) -> Bundle | None:
        if all(bundle.root != root for bundle in self.bundles.values()):
            self.refresh()  # another replica may have listed it first
        return next((bundle for bundle in self.bundles.values() if bundle.root == root), None)


def _load(folder: Path) -> Bundle | None:
    try:
        require_model_name(folder.name)
        bundle = Bundle.read(folder)
    except VeilmulError as error:
        _log.error("bundle left out", extra=fields(model=folder.name, reason=str(error)))
        return None
    _log.info("bundle loaded", extra=fields(model=folder.name, root=bundle.root.hex()))
    return bundle


def _stamp(folder: Path) -> object:
    try:
        statuses = [(folder / name).stat() for name in FILES]
    except OSError:
        return "incomplete"
    return [(status.st_ino, status.st_ctime_ns, status.st_size) for status in statuses]
