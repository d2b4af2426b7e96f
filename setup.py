"""The C extension. All else is in pyproject.toml. Without a compiler, the install goes on without it."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

NATIVE = Extension(
    "shards._native",
    sorted(glob("native/*.c")),
    depends=sorted(glob("native/*.h")),
    extra_compile_args=["-std=c11", "-O3", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)

if sysconfig.get_config_var("Py_GIL_DISABLED"):  # a free-threaded Python has no stable ABI to build it on
    setup()
else:
    setup(ext_modules=[NATIVE], options={"bdist_wheel": {"py_limited_api": "cp311"}})
