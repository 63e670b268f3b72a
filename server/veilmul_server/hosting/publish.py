"""Making a bundle from what a plugin built, and proving that it computes the same."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from veilmul_common import models_pb2 as pb
from veilmul_common.arrays import Bytes
from veilmul_common.errors import InputError
from veilmul_common.models.assembly import assemble, dtype_code
from veilmul_common.models.language import CONFIG_KEYS
from veilmul_common.models.manifest import MANIFEST_VERSION
from veilmul_common.models.sites import Site, find_sites, guess_stacks
from veilmul_common.protocol import balance, fixedpoint, words
from veilmul_common.protocol.params import MATRIX_NORM, VISIBLE_VALUE_BYTES
from veilmul_server.hosting.bundle import Bundle
from veilmul_server.hosting.export import export
from veilmul_server.plugins import LanguageModel, TorchModel

_SLAB_VALUES = 1 << 20
_TOLERANCE = 1e-3


def make_bundle(model: TorchModel | LanguageModel, plugin: str) -> Bundle:
    manifest = pb.Manifest(version=MANIFEST_VERSION)
    if isinstance(model, TorchModel):
        module = model.module.eval().cpu().float()
        program, tensors, stacks = export(model)
        manifest.program.CopyFrom(program)
        examples = list(_resized_examples(model, program))
    elif isinstance(model, LanguageModel):
        module = model.model.eval().cpu().float()
        config = {k: v for k, v in model.model.config.to_dict().items() if k in CONFIG_KEYS}
        manifest.language_model.task = model.task
        manifest.language_model.config = json.dumps(config, sort_keys=True)
        tensors, stacks = _language_parts(module)
        examples = [{"input_ids": torch.arange(3, 11).view(2, 4) % config["vocab_size"]}]
    else:
        raise InputError(f"a plugin must return a TorchModel or a LanguageModel, got {model!r:.80}")
    weights = {
        name: site.weight.detach() for stack in stacks for site in stack for name in site.names
    }
    _require_same(module, assemble(manifest, tensors, weights, memory=1 << 62), examples)
    blobs = dict(_tensor_blobs(manifest, tensors))
    for index, (name, content) in enumerate(model.assets.items()):
        manifest.assets.add(name=name, size=len(content))
        blobs[f"asset.{index}"] = np.frombuffer(content, np.uint8)
    for index, stack in enumerate(stacks):
        blobs[f"scales.{index}"], blobs[f"matrix.{index}"] = _matrix_blobs(manifest, stack)
    return Bundle(manifest.SerializeToString(deterministic=True), blobs, plugin)


def _language_parts(module: nn.Module) -> tuple[dict[str, Tensor], list[list[Site]]]:
    sites = find_sites(module)
    stacks = guess_stacks(sites)
    stacked = {site for stack in stacks for site in stack}
    remote = {name for site in sites for name in site.names}
    # With the buffers that a state dict leaves out, such as rotary frequencies.
    named = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    tensors = {name: value for name, value in named if name not in remote}
    return tensors, stacks + [[site] for site in sites if site not in stacked]


def _resized_examples(model: TorchModel, program: pb.Program) -> Iterator[Mapping[str, Tensor]]:
    """The example, and the same with every dynamic axis at its least and a little larger."""
    yield model.example
    for grow in (False, True):
        resized = dict(model.example)
        for entry in program.inputs:
            for axis, (size, dimension) in enumerate(zip(entry.example, entry.shape, strict=True)):
                length = min(size + 3, dimension.most) if grow else dimension.least
                resized[entry.name] = resized[entry.name].index_select(
                    axis, torch.arange(length) % size
                )
        yield resized


def _require_same(module: nn.Module, rebuilt: nn.Module, examples: list[Any]) -> None:
    for example in examples:
        with torch.no_grad():
            try:
                wanted = _tensors_of(module(**example))
            except (RuntimeError, ValueError):
                continue  # a size that the module itself does not take
            found = _tensors_of(rebuilt(**example))
        if len(found) != len(wanted) or not all(map(_close, found, wanted)):
            shapes = [list(x.shape) for x in example.values()]
            raise InputError(
                f"at shapes {shapes}, the exported model's outputs are not the model's"
            )


def _tensors_of(outputs: Any) -> list[Tensor]:
    leaves = tree_leaves(dict(outputs) if isinstance(outputs, Mapping) else outputs)
    return [leaf.double() for leaf in leaves if isinstance(leaf, Tensor)]


def _close(found: Tensor, wanted: Tensor) -> bool:
    scale = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0.0
    same_shape = found.shape == wanted.shape
    return same_shape and torch.allclose(found, wanted, 0, _TOLERANCE * scale, equal_nan=True)


def _tensor_blobs(manifest: pb.Manifest, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Bytes]]:
    entries: dict[int, pb.Manifest.Tensor] = {}
    for name, tensor in tensors.items():
        if id(tensor) not in entries:
            entries[id(tensor)] = manifest.tensors.add(
                dtype=dtype_code(tensor.dtype), shape=tensor.shape
            )
            yield f"tensor.{len(entries) - 1}", tensor.numpy(force=True).ravel().view(np.uint8)
        entries[id(tensor)].names.append(name)


def _matrix_blobs(manifest: pb.Manifest, stack: list[Site]) -> tuple[Bytes, Bytes]:
    """The scales and the integers. They are stored, so a root outlives any change in rounding."""
    first = stack[0]
    entry = manifest.matrices.add(groups=first.groups)
    for site in stack:
        entry.weights.add(names=site.names, shape=site.weight.shape, flipped=site.flipped)
    matrix = np.ascontiguousarray(torch.cat([site.matrix for site in stack]).numpy())
    if not np.isfinite(matrix).all():
        raise InputError(f"{first.name} has weights that are not finite")
    if first.kind == "convolution":
        factors = balance.kernel_factors(matrix, first.weight.shape[2:].numel(), first.groups)
    else:
        factors = balance.column_factors(matrix)
    step, units, parts = max(1, _SLAB_VALUES // matrix.shape[1]), [], []
    for start in range(0, len(matrix), step):
        slab = matrix[start : start + step]
        encoded = fixedpoint.encode(slab, balance.reciprocal(factors), MATRIX_NORM)
        units.append(encoded.units / balance.smallest(factors))
        parts.append(words.pack(encoded.values.astype(np.uint64), VISIBLE_VALUE_BYTES))
    return np.concatenate([*units, factors]).view(np.uint8), np.concatenate(parts)
