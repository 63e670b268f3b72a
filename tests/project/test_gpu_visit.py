"""`make gpu` gets on past failures, keeps to its time, and loses nothing that it has measured."""

import json
import re
import runpy
import sys

import psutil
import pytest

from support.rig import ROOT, run, until

SCRIPT = runpy.run_path(str(ROOT / "scripts" / "gpu.py"))


def step(name, code, seconds=60):
    return SCRIPT["Step"](name, ["-c", code], seconds)


def entries(folder):
    return [*map(json.loads, (folder / "results.jsonl").read_text().splitlines())]


def has_ended(process):
    try:
        return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failure_or_a_hang_costs_only_its_own_step(tmp_path):
    hang = (
        "import subprocess as s; child = s.Popen(['sleep', '99']); print(child.pid); child.wait()"
    )
    read_so_far = f"print(len(open({str(tmp_path / 'results.jsonl')!r}).readlines()), 'so far')"
    plan = [step("fails", "1 / 0"), step("hangs", hang, seconds=2), step("works", read_so_far)]
    assert not SCRIPT["visit"](plan, 60, tmp_path)
    assert [entry["outcome"] for entry in entries(tmp_path)] == ["failed", "timed out", "passed"]
    report = (tmp_path / "report.md").read_text()
    assert "ZeroDivisionError" in report
    assert "2 so far" in report
    until(lambda: has_ended(int(report.split("# hangs")[1].split()[0])))


def test_no_step_begins_once_the_time_is_up(tmp_path):
    SCRIPT["visit"]([step("late", "print('it ran')")], 0, tmp_path)
    assert [entry["outcome"] for entry in entries(tmp_path)] == ["no time left"]
    assert "it ran" not in (tmp_path / "report.md").read_text()


def test_its_test_step_has_every_test_that_needs_a_gpu():
    files = (ROOT / "tests").rglob("*.py")
    marked = {str(f.relative_to(ROOT)) for f in files if re.search(r"mark\.cuda", f.read_text())}
    arguments = next(SCRIPT["steps"](small=False)).arguments
    assert marked == {argument for argument in arguments if argument.endswith(".py")}


@pytest.mark.slow
def test_every_step_runs(tmp_path):
    run("make", "gpu", f"PYTHON={sys.executable}", f"OUT={tmp_path}", cwd=ROOT)
    tests, *timings = entries(tmp_path)
    assert tests["outcome"] == "passed"
    assert len(timings) >= 9
    assert all(table["rows"] for entry in timings for table in entry["figures"]["tables"])
    assert timings[0]["figures"]["tables"][0]["rows"][0]["speedup"] > 0
