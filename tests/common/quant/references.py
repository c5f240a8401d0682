"""The packing code of AutoAWQ and GPTQModel.

Neither package can be imported beside the pinned versions of its dependencies, and peft would try
to if it found them. So they are installed aside, without dependencies, and only the modules
that the tests call are real.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

PINS = ["autoawq==0.2.9", "gptqmodel==7.3.4"]
FOLDER = Path(sys.prefix) / "-".join(["references", *PINS])
REAL = {
    "awq.modules.linear.gemm",
    "awq.quantize.quantizer",
    "awq.utils.packing_utils",
    "gptqmodel.nn_modules.qlinear",
    "gptqmodel.utils.model",
    "gptqmodel.utils.paroquant",
}


def install():
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        target = Path(scratch) / "packages"
        options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-compile"]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, "--target", target, *PINS],
            check=True,
        )
        try:
            target.rename(FOLDER)
        except OSError:
            assert FOLDER.exists()  # Another test process was quicker.


class Placeholders(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the rest of both packages."""

    def find_spec(self, name, path, target=None):
        if name.split(".")[0] not in ("awq", "gptqmodel", "pcre") or name in REAL:
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = [str(FOLDER.joinpath(*name.split(".")))]
        return spec

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return (
                mock.MagicMock(return_value=(None, ""))
                if name == "try_import"
                else mock.MagicMock()
            )

        module.__getattr__ = attribute


@functools.cache
def reference(name):
    if not FOLDER.exists():
        install()
    with mock.patch.object(sys, "meta_path", [Placeholders(), *sys.meta_path]):
        before = set(sys.modules)
        module = importlib.import_module(name)
    for added in set(sys.modules) - before:
        if added.split(".")[0] in ("awq", "gptqmodel", "pcre"):
            del sys.modules[added]
    return module
