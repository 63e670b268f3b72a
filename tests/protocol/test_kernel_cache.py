"""Compiled kernels are kept between processes, but never outlive the sources they came from."""

import json
import os
import shutil
import sys

import grimp
import pytest

from support.rig import ROOT, run
from veilmul_common.jit.sources import modules_drawn_on

PROBE = """
import json
from veilmul.secret import entropy
variance = entropy.noise(1_000_000).var()
print(json.dumps([round(2 * variance), bool(entropy._count_bits.stats.cache_hits)]))
"""
# Tests may run as root, whom no permission stops.
READ_ONLY = """
import errno, os, sys
def refuse_writing(event, arguments):
    if event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        raise OSError(errno.EROFS, "Read-only file system")
sys.addaudithook(refuse_writing)
"""
CHANGED_NUMBA = {
    "a name is gone": "import numba.core.ccallback; del numba.core.caching.NullCache",
    "a method differs": """
from numba.core.compiler import CompileResult
rebuild = CompileResult._rebuild
CompileResult._rebuild = lambda *parts: rebuild(*parts)
""",
}


class Install:
    """A copy of the thin client, with caches of its own."""

    def __init__(self, folder):
        self.folder = folder
        for package in (ROOT / "client" / "veilmul", ROOT / "common" / "veilmul_common"):
            shutil.copytree(package, folder / package.name, ignore=lambda *_: ["__pycache__"])
        self.environment = os.environ | {
            "PYTHONPATH": str(folder),
            "PYTHONDONTWRITEBYTECODE": "1",
            "XDG_CACHE_HOME": str(folder / "user"),
            "NUMBA_CACHE_DIR": "",
        }

    def probe(self, before=""):
        """The bits of the noise that a new process draws, and whether its kernel was cached."""
        printed = run(sys.executable, "-c", before + "\n" + PROBE, env=self.environment).stdout
        return tuple(json.loads(printed))

    def upgrade(self):
        """As pip would: the kernel's own file stays the same, and so does the cache."""
        params = self.folder / "veilmul_common" / "protocol" / "params.py"
        params.write_text(params.read_text().replace("NOISE_BITS = 21", "NOISE_BITS = 24"))

    @property
    def entries(self):
        return list(self.folder.rglob("*.kernel"))


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


def test_an_upgrade_of_another_file_reaches_the_kernel(install):
    assert [install.probe(), install.probe()] == [(21, False), (21, True)]
    install.upgrade()
    assert [install.probe(), install.probe()] == [(24, False), (24, True)]
    assert len(install.entries) == 1


@pytest.mark.slow
def test_a_process_that_outlives_an_upgrade_leaves_no_old_kernel_behind(install):
    upgrade = """
import pathlib, veilmul
from veilmul_common.protocol import params
path = pathlib.Path(params.__file__)
path.write_text(path.read_text().replace("NOISE_BITS = 21", "NOISE_BITS = 24"))
"""
    assert [install.probe(upgrade), install.probe()] == [(21, False), (24, False)]


@pytest.mark.slow
def test_a_damaged_entry_is_a_miss_and_is_mended(install):
    install.probe()
    (entry,) = install.entries
    whole = entry.read_bytes()
    flipped = whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:]
    for damaged in (b"", whole[: len(whole) // 2], flipped):
        entry.write_bytes(damaged)
        assert install.probe() == (21, False)
    assert install.probe() == (21, True)


@pytest.mark.slow
@pytest.mark.parametrize("named_folder", [False, True])
def test_a_read_only_cache_is_used_if_filled_and_harmless_if_not(install, named_folder):
    if named_folder:
        install.environment["NUMBA_CACHE_DIR"] = str(install.folder / "named")
    assert (install.probe(READ_ONLY), install.entries) == ((21, False), [])
    install.probe()
    assert install.entries[0].is_relative_to(install.folder / "named") == named_folder
    assert install.probe(READ_ONLY) == (21, True)


@pytest.mark.slow
def test_an_install_that_cannot_be_written_to_uses_the_users_cache(install):
    (install.folder / "veilmul_common" / "jit" / "__pycache__").touch()
    assert [install.probe(), install.probe()] == [(21, False), (21, True)]
    assert install.entries[0].is_relative_to(install.folder / "user")


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGED_NUMBA)
def test_another_numba_gets_its_public_cache_which_still_follows_upgrades(install, change):
    changed = CHANGED_NUMBA[change]
    assert [install.probe(changed), install.probe(changed)] == [(21, False), (21, True)]
    assert list(install.folder.rglob("*.nbi"))
    assert not install.entries
    install.upgrade()
    assert install.probe(changed) == (24, False)
    assert install.probe(changed + "\n" + READ_ONLY) == (24, False)


def test_the_key_covers_every_module_that_a_kernels_module_imports():
    graph = grimp.build_graph("veilmul", "veilmul_common", cache_dir=None)
    with_kernels = graph.find_modules_that_directly_import("veilmul_common.jit")
    assert "veilmul.secret.masking" in with_kernels
    for module in with_kernels:
        assert modules_drawn_on(module) >= graph.find_upstream_modules(module), module
