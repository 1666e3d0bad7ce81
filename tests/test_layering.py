"""Imports run one way, and the layers that people drop into their own code stay light."""

import ast
import subprocess
import sys
from pathlib import Path

import mabn_fast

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


def test_importing_the_package_loads_only_its_lowest_layers():
    command = [sys.executable, "-c", "import sys, mabn_fast; print(*sys.modules)"]
    loaded = set(
        subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT.parent).stdout.split()
    )
    assert "mabn_fast.nn" in loaded
    assert not loaded & {"torchvision", "triton", "wilds"}
    assert not loaded & {f"mabn_fast.{name}" for name in CHAIN[CHAIN.index("engine") :]}
