"""The optional C parts. Without a compiler the package installs and works without them."""

import os
from glob import glob

from setuptools import Extension, setup

# An optional extension hides compile errors, so our own builds set this.
STRICT = os.environ.get("KFD_TRACER_STRICT_BUILD") == "1"


def optional(name, folder):
    return Extension(
        name,
        sources=sorted(glob(f"{folder}/*.c")),
        depends=sorted(glob(f"{folder}/*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", "1")],
        extra_compile_args=[
            *["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden", "-pthread"],
            *(["-Werror"] if STRICT else []),
        ],
        extra_link_args=["-pthread"],
        libraries=["dl"],
        py_limited_api=True,
        optional=not STRICT,
    )


setup(
    ext_modules=[
        optional("tracer.kfd._native", "tracer/kfd/c"),
        optional("tracer.recording._native", "tracer/recording/c"),
        # Not a Python module: the ROCm runtime loads it into the traced job.
        optional("tracer.runtime._shim", "tracer/runtime/shim"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
