"""Builds the native libraries with ninja; tools/native_build.py describes them."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

sys.path.insert(0, str(Path(__file__).resolve().parent))
from tools import native_build

LIBRARIES = native_build.libraries()


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        native_build.build(
            {
                Path(self.get_ext_fullpath(f"torchqkern._backends.{lib.name}")): lib
                for lib in LIBRARIES
            }
        )


class BuildWithShaders(build_py):
    """Metal shaders ship as source. An editable install reads them where they are."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            shaders = Path(self.build_lib, "torchqkern/_backends/mps/shaders")
            self.copy_tree("csrc/mps", str(shaders))
            self.copy_tree("csrc/formats", str(shaders / "formats"))


setup(
    ext_modules=[
        Extension(f"torchqkern._backends.{lib.name}", [], py_limited_api=True) for lib in LIBRARIES
    ],
    cmdclass={"build_ext": NinjaBuild, "build_py": BuildWithShaders},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
