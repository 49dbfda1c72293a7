"""The one thing that pyproject.toml cannot say: a compiled module that envloom can do without."""

import numpy
from setuptools import Extension, setup

speedups = Extension(
    "envloom.shared._speedups",
    ["envloom/shared/_speedups.c"],
    include_dirs=[numpy.get_include()],
    # Should a NumPy move an accessor, the build must fail, and not the import.
    extra_compile_args=["-O3", "-Werror=implicit-function-declaration"],
    optional=True,
)
setup(ext_modules=[speedups])
