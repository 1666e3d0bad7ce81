"""benchmarks/gpu.sh succeeds only if every stage ran, and its stages need no tyro."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Stands in for Python on a machine with a GPU, which lacks the module $LACKS.
PYTHON = """#!/bin/sh
if [ "$1" = -c ]; then
  for word; do [ "$word" != "$LACKS" ] || echo "$word"; done
else
  echo "$OUTCOME in 1s"
fi
"""
WITHOUT_TYRO = """
import sys, pytest
sys.modules.update(dict.fromkeys(["tyro", "wilds", "imagecodecs"]))
sys.exit(pytest.main(["-q", "tests/methods/test_on_a_gpu.py", "-k", "on_cpu and graphed and erm"]))
"""


@pytest.mark.parametrize(
    ("machine", "status", "line"),
    [
        ({"LACKS": "tyro"}, 0, "method-tests: passed"),
        ({"LACKS": "hypothesis"}, 1, "method-tests: SKIPPED: needs hypothesis"),
        ({"LACKS": "rich", "STAGES": "train"}, 1, "train: SKIPPED: needs rich"),
        ({"OUTCOME": "39 skipped"}, 1, "method-tests: SKIPPED: no test ran"),
        ({"STAGES": "info method-test"}, 1, "method-test: NO SUCH STAGE"),
    ],
)
def test_a_skipped_stage_is_a_failure(tmp_path, machine, status, line):
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "OUTCOME": "3 passed, 1 skipped"} | machine
    done = subprocess.run([ROOT / "benchmarks/gpu.sh", tmp_path], env=environment, capture_output=True)
    summary = (tmp_path / "summary.md").read_text()
    assert done.returncode == status and line in summary, summary
    assert status or summary.count(": passed") == 15


def test_the_methods_tests_run_without_tyro():
    how = {
        "env": os.environ | {"MABN_FAST_TEST_HUGE": "1"},
        "cwd": ROOT,
        "capture_output": True,
        "text": True,
    }
    done = subprocess.run([sys.executable, "-c", WITHOUT_TYRO], **how)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
