"""Builds the native libraries with ninja; tools/native_build.py describes them."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))
from tools import native_build

LIBRARIES = native_build.libraries()


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        native_build.build(
            {Path(self.get_ext_fullpath(f"torchqkern.{lib.name}")): lib for lib in LIBRARIES}
        )


setup(
    ext_modules=[Extension(f"torchqkern.{lib.name}", [], py_limited_api=True) for lib in LIBRARIES],
    cmdclass={"build_ext": NinjaBuild},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
