"""An install with no compiler, and with no library but torch."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import mabn_fast

ROOT = Path(__file__).parents[1]
JOB = """
import torch, mabn_fast
model, images = torch.load("given.pt", weights_only=False)
adapter = mabn_fast.Adapter(model)
site = adapter.adapt(torch.utils.data.DataLoader(images, 32))
results = [mabn_fast.convert(model)(images), adapter.outputs(images, site), adapter.folded(site)(images)]
torch.save([site.advice, site.model, mabn_fast.__path__[0], *results], "results.pt")
try:
    site.save("site.safetensors")
except mabn_fast.errors.UserError as error:
    print(error)
"""


def link_torch(site):
    """It, and the modules that it requires. Its CUDA libraries are found from its real folder."""
    wanted = [each.name for each in map(Requirement, requires("torch")) if not each.marker]
    for name in "torch", "torchgen", "functorch", "mpmath", "markupsafe", *wanted:
        spec = find_spec(name.replace("-", "_"))
        if spec:
            path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            (site / path.name).symlink_to(path)
    if (libraries := Path(torch.__file__).parents[1] / "nvidia").exists():
        (site / "nvidia").symlink_to(libraries)


def test_it_installs_and_adapts_tensors(tmp_path):
    cmake, source, site = pytest.importorskip("cmake"), tmp_path / "source", tmp_path / "site"
    for name in "mabn_fast", "csrc":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in "pyproject.toml", "setup.py", "CMakeLists.txt", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    bare = {"PATH": cmake.CMAKE_BIN_DIR, "HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
    bare["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
    install = "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site
    subprocess.run([sys.executable, "-m", "pip", *install, source], env=bare, check=True)
    assert not list(site.rglob("*.so"))

    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU()).eval()
    images = 3 + torch.nn.functional.interpolate(torch.randn(32, 3, 4, 4), 16)
    torch.save((model, images), tmp_path / "given.pt")
    link_torch(site)
    how = {"env": bare | {"PYTHONPATH": str(site)}, "cwd": tmp_path, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-S", "-c", JOB], **how)  # -S hides every other library
    assert done.returncode == 0, done.stderr
    assert "reference back end" in done.stderr and "install a C++20 compiler" in done.stderr
    assert "pip install safetensors" in done.stdout

    adapter = mabn_fast.Adapter(model)
    expected = adapter.adapt(images)
    advice, identity, folder, *results = torch.load(tmp_path / "results.pt")
    assert (advice, identity, folder) == ("use", expected.model, str(site / "mabn_fast"))
    torch.testing.assert_close(results, [model(images), *[adapter.outputs(images, expected)] * 2])
