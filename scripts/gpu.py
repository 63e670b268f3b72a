"""`make gpu`: all that needs a GPU, the most important first, within eight minutes.

Each step is a process of its own with a time limit, so one that fails or hangs costs only itself.
Its output goes to `report.md` as it comes, and its figures to `results.jsonl` when it ends.
Nothing is installed: the steps run the checkout with this interpreter, which needs only the
libraries. This file itself needs none, so that it can say which are missing.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 470  # leaves ten of the eight minutes for starting and stopping
_LEAST_SECONDS = 5  # less is not worth starting a step for
_LIBRARIES = (
    "cryptography google.protobuf grpc grpc_health grpc_reflection hypothesis matplotlib numba "
    "numpy platformdirs prometheus_client psutil pydantic_settings pytest rich safetensors "
    "threadpoolctl torch triton typer pandas pyarrow openpyxl scipy transformers opacus sklearn"
)


class Step(NamedTuple):
    """One command of this interpreter's, and the most seconds that it may take."""

    name: str
    arguments: list[str]
    seconds: float


def steps(*, small: bool) -> Iterator[Step]:
    """In the order of their importance. `small` has sizes that a CPU runs in seconds."""
    bench = ["-m", "veilmul.cli", "bench", "--json", *(["--quick"] if small else [])]

    def product(name: str, width: int, rows: int, level: int, seconds: float) -> Step:
        if small:
            width, rows = width // 256, min(rows, 16)
        case = [f"--shape={width}", f"--rows={rows}", f"--level={level}", "--pads=lattice"]
        return Step(name, bench + case, seconds)

    # The files are named, since the others need libraries that may be missing.
    tests = ["tests/server/test_engine.py", "tests/models/test_training.py"]
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    yield Step("cuda-tests", [*pytest, "-m", "cuda", *tests], 120)
    yield product("width-16384", 16384, 4096, 2, 150)
    yield product("width-8192", 8192, 4096, 2, 70)
    yield product("width-4096", 4096, 4096, 2, 50)
    yield product("one-row", 16384, 1, 2, 70)
    yield product("level-3", 16384, 4096, 3, 170)
    for suite, seconds in (("engine", 45), ("hosted", 240), ("risk", 240), ("load", 120)):
        yield Step(suite, [*bench, suite], seconds)


def run_step(step: Step, seconds: float, report: IO[str]) -> dict[str, Any]:
    """Run it for at most so long, and return its entry for `results.jsonl`."""
    is_bench, started = "--json" in step.arguments, time.monotonic()
    with tempfile.TemporaryFile("w+") as figures:
        process = subprocess.Popen(
            [sys.executable, *step.arguments],
            cwd=ROOT,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=figures if is_bench else report,
            stderr=report,
            start_new_session=True,  # so that its workers can be ended with it
        )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # their servers end when their pipes close
            process.wait()
        entry = {"step": step.name, "outcome": outcome, "seconds": time.monotonic() - started}
        if is_bench and outcome == "passed":
            figures.seek(0)
            entry["figures"] = json.load(figures)
    return entry


def visit(plan: list[Step], seconds: float, folder: Path) -> bool:
    """Run the steps in turn until the time is up. Returns whether all that were begun passed."""
    deadline, all_passed = time.monotonic() + seconds, True
    folder.mkdir(parents=True, exist_ok=True)
    # Appended to, so that a second visit does not wipe out the first.
    with (
        (folder / "report.md").open("a", buffering=1, encoding="utf-8") as report,
        (folder / "results.jsonl").open("a", buffering=1, encoding="utf-8") as results,
    ):
        for step in plan:
            print(f"\n# {step.name}\n", file=report)
            left = deadline - time.monotonic()
            if left < _LEAST_SECONDS:
                entry: dict[str, Any] = {"step": step.name, "outcome": "no time left", "seconds": 0}
            else:
                entry = run_step(step, min(step.seconds, left), report)
                all_passed &= entry["outcome"] == "passed"
            print(json.dumps(entry), file=results)
            for file in (report, sys.stdout):
                line = f"{step.name}: {entry['outcome']} ({entry['seconds']:.0f} s)"
                print(line, file=file, flush=True)
    return all_passed


def _environment() -> dict[str, str]:
    paths = [str(ROOT / part) for part in ("client", "common", "server")]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    # The figures are to be of this machine, whatever server the user's variables name.
    kept = {name: value for name, value in os.environ.items() if not name.startswith("VEILMUL_")}
    return kept | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package
        return False


def _has_gpu() -> bool:
    asking = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", asking], capture_output=True).returncode == 0


def main() -> None:
    started, names = time.monotonic(), [step.name for step in steps(small=False)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"only these, of: {' '.join(names)}")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(names):
        parser.error(f"there is no step {min(unknown)!r}; choose from {', '.join(names)}")
    if missing := [module for module in _LIBRARIES.split() if not _is_installed(module)]:
        print(f"{sys.executable} lacks {', '.join(missing)}. Steps that need them will fail.")
    small = not _has_gpu()
    if small:
        print("torch finds no GPU, so the sizes are small and the figures mean nothing.")
    plan = [step for step in steps(small=small) if step.name in (options.steps or names)]
    all_passed = visit(plan, SECONDS - (time.monotonic() - started), options.out)
    print(f"The results are in {options.out}.")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
