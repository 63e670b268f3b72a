"""Runs one suite, in a process that is held to the client's cores from its start."""

import importlib
import os
import pickle
import sys
from collections.abc import Iterator
from subprocess import PIPE, Popen

from veilmul.bench.harness import Bench, Table, held_to
from veilmul_common.errors import VeilmulError


def run_suite(name: str, bench: Bench, cores: list[int]) -> Iterator[Table]:
    with held_to(cores):
        worker = Popen([sys.executable, "-Pm", "veilmul.bench.worker"], stdin=PIPE, stdout=PIPE)
    with worker:
        printed, _ = worker.communicate(pickle.dumps((name, bench)))
    if worker.returncode:
        raise VeilmulError(f"the {name} suite failed; its error is printed above")
    yield from pickle.loads(printed)


def main() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints stays out of the results
    name, bench = pickle.load(sys.stdin.buffer)
    try:
        tables = list(importlib.import_module(f"veilmul.bench.suites.{name}").run(bench))
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: the {name} suite needs {error.name}; docs/performance.md lists the extras"
        )
    except VeilmulError as error:
        sys.exit(f"error: {error}")
    with results:
        pickle.dump(tables, results)


if __name__ == "__main__":
    main()
