"""The optional parts of an install, and refusing work for which one is missing."""

import importlib.util

from veilmul_common.errors import InputError, VeilmulError

_TABLES = ("pandas", "pyarrow", "openpyxl")

# The modules by which each extra of pyproject.toml is known to be installed.
_MODULES = {
    "torch": ("torch",),
    "models": ("torch", "transformers"),
    "server": ("torch", "pydantic_settings", "grpc_health"),
    "ray": ("ray",),
    "finance": (*_TABLES, "scipy", "matplotlib"),
    "attention": (*_TABLES, "PIL", "pydantic"),  # and torch, which sealing can do without
    "train": (*_TABLES, "opacus", "sklearn", "matplotlib", "PIL"),
    "audit": ("matplotlib", "skimage", "sklearn"),
    "bench": ("torch", "matplotlib", "threadpoolctl"),
}


def has_extra(extra: str) -> bool:
    return all(importlib.util.find_spec(module) for module in _MODULES[extra])


def require_extra(
    extra: str, needed_by: str = "this command", error: type[VeilmulError] = InputError
) -> None:
    """Raise `error` unless the extra is installed. Nothing is imported, so this is quick."""
    if not has_extra(extra):
        raise error(f"{needed_by} needs Veilmul's [{extra}] extra installed")
