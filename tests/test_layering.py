"""Imports run one way, and the layers that people drop into their own code stay light."""

import ast
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

import mabn_fast
from mabn_fast.cli.entry import COMMANDS, HELP, HOW_STORED

ROOT = Path(mabn_fast.__file__).parent
CHAIN = [
    *("errors", "text", "options", "own_code", "kernels", "functional", "nn", "__init__", "engine", "data"),
    *(
        "models",
        "adaptation",
        "methods",
        "migrations",
        "scoring",
        "serve",
        "review",
        "runs",
        "loading",
        "reports",
        "cli",
    ),
]
ALLOWED = {layer: set(CHAIN[: place + 1]) for place, layer in enumerate(CHAIN)}
ALLOWED |= {layer: {layer, "errors", "text"} for layer in ("data", "engine")}  # they know no model or method
ALLOWED["adaptation"] -= {"data", "models"}
ALLOWED["serve"] -= {"methods", "models"}


def layers_imported(source):
    """Anywhere in a file, functions included."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    tops = [[*name.split("."), ""][1] for name in names if name.split(".")[0] == "mabn_fast"]
    return {top if top in {path.stem for path in ROOT.iterdir()} else "__init__" for top in tops}


def test_every_form_of_import_is_seen():
    source = "import mabn_fast.nn.twin, torch\nfrom mabn_fast import engine, convert\n"
    source += "def late():\n    from mabn_fast.train import main"
    assert layers_imported(source) == {"nn", "engine", "__init__", "train"}


def test_imports_run_one_way():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} <= ALLOWED.keys()
    # Left out: the commands, which may use anything, and the package's own file, which the next test covers.
    files = [*(ROOT / f"{name}.py" for name in CHAIN[:4]), ROOT / "loading.py", *ROOT.glob("*/**/*.py")]
    upward = {
        str(path): layers_imported(path.read_text("utf-8"))
        - ALLOWED[Path(path.relative_to(ROOT).parts[0]).stem]
        for path in files
    }
    assert {path: layers for path, layers in upward.items() if layers} == {}


def loaded_by(program, *words):
    command = [
        sys.executable,
        "-c",
        f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {program}",
    ]
    done = subprocess.run([*command, *words], capture_output=True, text=True, check=True, cwd=ROOT.parent)
    return set(done.stdout.splitlines()[-1].split())


def test_converting_a_model_loads_only_the_lowest_layers():
    loaded = loaded_by("import mabn_fast; mabn_fast.convert, mabn_fast.benchmark")
    assert "mabn_fast.nn" in loaded
    assert not loaded & {"torchvision", "triton", "wilds"}
    assert not loaded & {f"mabn_fast.{name}" for name in CHAIN[CHAIN.index("engine") :]}


def test_predicting_loads_nothing_of_training_scoring_or_plotting():
    loaded = loaded_by("import mabn_fast.cli.predict, mabn_fast.runs.serving")
    assert not loaded & {"sklearn", "scipy", "pandas", "matplotlib", "wilds", "mabn_fast.runs.trainer"}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_stored_help_is_the_commands_own(command, capsys):
    """Its words, since their layout is the parser's and changes with that."""

    def words(text):
        return set(re.findall(r"(?<![\w-])(?:--[a-z][\w-]*|[a-z]{4,}|\d[\d.e-]*\d)", text))

    assert "torch" not in loaded_by("from mabn_fast.__main__ import main; main()", command, "--help")
    with pytest.raises(SystemExit), mock.patch.dict(os.environ, HOW_STORED):
        import_module(f"mabn_fast.cli.{command}").main(["--help"])
    stored = (HELP / f"{command}.txt").read_text()
    assert words(stored) == words(capsys.readouterr().out), "Run python -m mabn_fast.cli.entry"
