"""The packing code of AutoAWQ, GPTQModel, auto-round and ModelOpt.

They need other versions of the pinned packages, or many more, and peft would import them if it
found them. So they are installed aside, without dependencies, and only the modules that the tests
call are real.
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

PINS = ["autoawq==0.2.9", "gptqmodel==7.3.4", "auto-round==0.16.1", "nvidia-modelopt==0.49.0"]
PACKAGES = {"auto_round", "auto_round_extension", "awq", "gptqmodel", "modelopt", "pcre"}
FOLDER = Path(sys.prefix) / "-".join(["references", *PINS])
REAL = {
    "auto_round.utils.bit_packing",
    "auto_round_extension.torch.qlinear_torch",
    "auto_round_extension.torch.qlinear_torch_zp",
    "awq.modules.linear.gemm",
    "awq.quantize.quantizer",
    "awq.utils.packing_utils",
    "gptqmodel.nn_modules.qlinear",
    "gptqmodel.utils.model",
    "gptqmodel.utils.paroquant",
    "modelopt.torch.quantization.qtensor.base_qtensor",
    "modelopt.torch.quantization.qtensor.mxfp8_tensor",
    "modelopt.torch.quantization.qtensor.nvfp4_tensor",
    "modelopt.torch.quantization.utils.core_utils",
    "modelopt.torch.quantization.utils.numeric_utils",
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
    """Stands in for the rest of those packages."""

    def find_spec(self, name, path, target=None):
        if name.split(".")[0] not in PACKAGES or name in REAL:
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
        if added.split(".")[0] in PACKAGES:
            del sys.modules[added]
    return module
