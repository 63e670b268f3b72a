"""A digest of all the source code that a module's kernels can draw on.

Numba compiles constants and callees from other files into a kernel, but keys its cache on the
kernel's own file. An upgrade that changed a security parameter would then leave the old one in use.
"""

import functools
import hashlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

# Lint allows no relative imports, and a test compares what this finds with a full parse.
_IMPORT = re.compile(
    r"^ *(?:from (veilmul[\w.]*) import (\([^)]*\)|.*)|import (veilmul[\w.]*))", re.M
)


class _Source(NamedTuple):
    digest: str
    imports: set[str]


@functools.cache
def source_digest(module: str) -> str:
    """Changes whenever `module` does, or any module of Veilmul's that it imports, however far."""
    sources = _reached(module)
    listing = "".join(f"{name} {sources[name].digest}\n" for name in sorted(sources))
    return hashlib.sha256(listing.encode()).hexdigest()


def modules_drawn_on(module: str) -> set[str]:
    return set(_reached(module))


def _reached(module: str) -> dict[str, _Source]:
    sources: dict[str, _Source] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name not in sources and (source := _read(name)):
            sources[name] = source
            waiting += source.imports
    if module not in sources:
        raise FileNotFoundError(f"{module} has no source file")
    return sources


@functools.cache
def _read(module: str) -> _Source | None:
    """None if the name is not a module's. Read once, so that it stays the code that was loaded."""
    package, *parts = module.split(".")
    if package not in sys.modules:
        return None
    place = Path(sys.modules[package].__path__[0], *parts)
    for path in (place / "__init__.py", place.with_suffix(".py")):
        if path.is_file():
            content = path.read_bytes()
            return _Source(hashlib.sha256(content).hexdigest(), _imports(content.decode()))
    return None


def _imports(code: str) -> set[str]:
    found = set()
    for origin, names, whole in _IMPORT.findall(code):
        found.add(origin or whole)
        found.update(
            f"{origin}.{name}" for name in re.findall(r"\w+", names)
        )  # any may be a module
    return found
