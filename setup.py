"""Builds dlmfast._native. It needs pybind11 and a C++17 compiler, but not torch."""

import sys
import tempfile
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError


class BuildExtension(build_ext):
    def build_extension(self, ext: Pybind11Extension) -> None:
        # Only on Linux do we share torch's OpenMP runtime. Elsewhere a second copy aborts the process.
        if sys.platform == "linux" and self.has_openmp():
            ext.extra_compile_args.append("-fopenmp")
            ext.extra_link_args.append("-fopenmp")
        super().build_extension(ext)

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text("#include <omp.h>\nint threads() { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(source)], output_dir=folder, extra_postargs=["-fopenmp"])
                self.compiler.link_shared_object(objects, str(Path(folder, "probe.so")), extra_postargs=["-fopenmp"])
            except (CCompilerError, ExecError):
                return False
        return True


native = Pybind11Extension(
    "dlmfast._native",
    sorted(path.as_posix() for path in Path("csrc").glob("*.cpp")),
    depends=sorted(path.as_posix() for path in Path("csrc").glob("*.h")),
    cxx_std=17,
    # No -march: the instruction set is chosen at run time. No -ffast-math: NaN and -inf carry meaning.
    extra_compile_args=["-O3", "-ffp-contract=fast"],
    # Without a compiler the package still installs, and warns when it first needs the extension.
    optional=True,
)

# One compiler for each core, or as many as MAX_JOBS says.
with ParallelCompile("MAX_JOBS"):
    setup(ext_modules=[native], cmdclass={"build_ext": BuildExtension})
