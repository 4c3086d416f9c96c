"""Declares the compiled extension. All else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

core = Extension(
    "streamds.compiled.core",
    sources=["streamds/compiled/core.pyx"],
    depends=sorted(glob("streamds/compiled/*.pxi") + glob("streamds/compiled/*.h")),
    include_dirs=["streamds/compiled"],
    language="c++",
    extra_compile_args=["-std=c++17"],
    optional=True,  # With no compiler the install goes on, and the tokenizers library does the extension's work.
)
setup(ext_modules=[core])
