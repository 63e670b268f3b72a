"""A bundle on disk: config.json, program.pb (the manifest) and weights.safetensors (the blobs)."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch

from veilmul_common.arrays import Bytes
from veilmul_common.errors import InputError, VeilmulError
from veilmul_common.files import replacing_folder
from veilmul_common.merkle import MerkleTree
from veilmul_common.models import manifest as manifests
from veilmul_common.models.manifest import MANIFEST_KEY, MatrixShape

FORMAT_VERSION = 1
FILES = CONFIG, PROGRAM, WEIGHTS = "config.json", "program.pb", "weights.safetensors"


class Bundle:
    """A published model: its manifest, its blobs and the Merkle tree over them."""

    def __init__(self, manifest: bytes, blobs: Mapping[str, Bytes], plugin: str) -> None:
        self.manifest = manifests.read_manifest(manifest, memory=1 << 62)
        self.blobs = blobs
        self.plugin = plugin
        self.pieces: dict[str, Bytes] = {MANIFEST_KEY: np.frombuffer(manifest, np.uint8)}
        for name, pieces in manifests.blobs(self.manifest).items():
            if name not in blobs or blobs[name].size != (pieces[-1].stop if pieces else 0):
                raise VeilmulError(f"{name} is missing or has the wrong size")
            self.pieces |= {key: blobs[name][start:stop] for key, start, stop in pieces}
        self.tree = MerkleTree()
        for key, piece in self.pieces.items():
            self.tree.put(key, piece.data)
        self.root = self.tree.root
        self.shapes = [MatrixShape.of(matrix) for matrix in self.manifest.matrices]

    @classmethod
    def read(cls, folder: Path) -> "Bundle":
        """The weights are mapped rather than loaded."""
        try:
            config = json.loads((folder / CONFIG).read_text(encoding="utf-8-sig"))
            if config["format"] != FORMAT_VERSION:
                raise VeilmulError(f"it has format {config['format']}, which needs a newer Veilmul")
            stored = safetensors.torch.load_file(folder / WEIGHTS)
            blobs = {name: blob.numpy().view(np.uint8).ravel() for name, blob in stored.items()}
            bundle = cls((folder / PROGRAM).read_bytes(), blobs, str(config["plugin"]))
            recorded = config["root"]
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise VeilmulError(f"a file is missing or damaged: {error!r}") from None
        if bundle.root.hex() != recorded:
            raise VeilmulError("its contents do not match the root in its config")
        return bundle

    def write(self, folder: Path, *, replace: bool) -> None:
        """It appears whole. A server that has the old one mapped keeps reading the old files."""
        require_room(folder, replace=replace)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing_folder(folder) as draft:
            config = {"format": FORMAT_VERSION, "plugin": self.plugin, "root": self.root.hex()}
            (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
            (draft / PROGRAM).write_bytes(self.pieces[MANIFEST_KEY].data)
            safetensors.numpy.save_file(dict(self.blobs), draft / WEIGHTS)
            shutil.copymode(draft / CONFIG, draft / WEIGHTS)  # the server may be another user


def require_room(folder: Path, *, replace: bool) -> None:
    if folder.exists() and not replace:
        raise InputError(f"{folder} exists. With --replace, clients must accept the new root.")
    if folder.exists() and (not folder.is_dir() or {f.name for f in folder.iterdir()} - set(FILES)):
        raise InputError(f"{folder} holds more than a bundle, so it is not replaced")
