"""Runs one suite, in a process that is held to the client's cores from its start."""

import contextlib
import importlib
import os
import pickle
import sys
from collections.abc import Iterator
from subprocess import PIPE, Popen

from veilmul.bench.harness import Bench, ResultTable, held_to
from veilmul_common.errors import VeilmulError


def run_suite(name: str, bench: Bench, cores: list[int]) -> Iterator[ResultTable]:
    with held_to(cores):
        worker = Popen([sys.executable, "-Pm", "veilmul.bench.worker"], stdin=PIPE, stdout=PIPE)
    assert worker.stdin and worker.stdout
    with worker:
        with worker.stdin:
            pickle.dump((name, bench), worker.stdin)
        with contextlib.suppress(EOFError):
            while True:  # each table as it comes, so that a run which is cut short loses none
                yield pickle.load(worker.stdout)
    if worker.returncode:
        raise VeilmulError(f"the {name} suite failed; its error is printed above")


def main() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints stays out of the results
    name, bench = pickle.load(sys.stdin.buffer)
    try:
        for table in importlib.import_module(f"veilmul.bench.suites.{name}").run(bench):
            pickle.dump(table, results)
            results.flush()
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: the {name} suite needs {error.name}; docs/performance.md lists the extras"
        )
    except VeilmulError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
