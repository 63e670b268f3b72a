"""Where a client keeps its files."""

import os
from pathlib import Path

import platformdirs


def config_folder() -> Path:
    return Path(os.environ.get("VEILMUL_HOME") or platformdirs.user_config_path("veilmul"))


def cache_folder() -> Path:
    home = os.environ.get("VEILMUL_HOME")
    return Path(home, "cache") if home else platformdirs.user_cache_path("veilmul")
