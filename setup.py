"""Builds the native kernels with CMake. Everything else is in pyproject.toml."""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def run(self):
        source = Path(__file__).parent.resolve()
        in_tree = self.inplace or self.editable_mode
        libraries = (source if in_tree else Path(self.build_lib).resolve()) / "mabn_fast" / "kernels"
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": libraries,
            "TORCH_DIR": Path(find_spec("torch").origin).parent,
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        # --fresh: a cached configuration may point into a build environment that is gone.
        if subprocess.run(["cmake", "--fresh", "-S", source, "-B", self.build_temp, *defines]).returncode:
            # pip hides this, so the package says it again when it first runs.
            self.warn(
                "CMake found no working compiler, so mabn_fast will run on its slow reference back end."
            )
            return
        self.spawn(["cmake", "--build", self.build_temp, "--parallel", str(os.cpu_count())])

    def get_outputs(self):
        return []

    def get_output_mapping(self):
        return {}


setup(
    ext_modules=[Extension("mabn_fast.kernels._baseline", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    # The libraries never call Python, so one wheel serves every version of it.
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
