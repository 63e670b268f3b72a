import os
import signal

# Spinning OpenMP threads in a server that shares the test's cores would slow everything.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from support.harness import TappedServer

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--long", action="store_true", help="the long forms of fault, fuzz and soak tests"
    )


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


@pytest.fixture(scope="session", autouse=True)
def _own_config_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("VEILMUL_")]:
            patch.delenv(name)
        patch.setenv("VEILMUL_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session")
def _shared_server():
    with TappedServer() as server:
        yield server


@pytest.fixture
def server(_shared_server):
    yield _shared_server
    _shared_server.tap.reset()


@pytest.fixture
def client(server):
    with server.connect(level=2) as client:
        yield client


@pytest.fixture(autouse=True)
def _seeded_torch():
    torch.manual_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A shell's background job ignores Ctrl-C, and the children that tests interrupt would too."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
