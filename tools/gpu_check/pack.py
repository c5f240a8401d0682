"""Packs the bundle from a build folder. scripts/gpu-check builds that first."""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from tools.gpu_check.bundle import MODULE
from tools.gpu_check.cases import CASES
from tools.gpu_check.rebuild import digest
from tools.gpu_check.trained import write_trained

ROOT = Path(__file__).resolve().parents[2]
NAME = "anyshard-gpu-check"
MOST_BYTES = 50_000_000
# These belong to the machine that runs it. Its own cuBLAS, NCCL and compiler may need a newer C++
# library than the builder's.
NOT_PACKED = re.compile(
    r"ld-linux|lib(c|m|dl|rt|pthread|resolv|util|gcc_s|stdc\+\+|cuda|cublas|cublasLt|nccl)\.so"
)
BORROWED = [
    "tests/bench/timeline.py",
    "tests/e2e/checkpoints.py",
    "tests/e2e/families.py",
    "tests/support/published.py",
]
# What a compiler's command says about this machine, and about warnings, which must not stop a try.
DROPPED_WITH_VALUE = {"-o", "-c", "-MF", "-MT", "-ccbin", "-isystem"}
DROPPED = re.compile(r"-I|-MD$|--?W[^l]|-Xptxas=--warn|-fuse-ld")


def output_of(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


class Build:
    """What Ninja knows of the module, for GPUs or for the emulator."""

    def __init__(self, folder: Path, emulated: bool) -> None:
        self.folder = folder
        self.emulated = emulated
        self.programs = folder / "bin" / ("emulated" if emulated else "")

    def command_for(self, target: str) -> list[str]:
        """The compiler or the linker with its arguments, without what stands around it."""
        words = shlex.split(output_of("ninja", "-C", self.folder, "-t", "commands", "-s", target))
        first = next(i for i, word in enumerate(words) if re.search(r"(\+\+(-\d+)?|nvcc)$", word))
        return words[first : [*words, "&&"].index("&&", first)]

    def inputs_of(self, target: str) -> list[Path]:
        # Ninja keeps what the host compiler reports, and leaves nvcc's reports in their files.
        if (report := self.folder / f"{target}.d").exists():
            listing = shlex.split(report.read_text().replace("\\\n", "").partition(":")[2])
        else:
            listing = output_of("ninja", "-C", self.folder, "-t", "deps", target).splitlines()[1:]
        files = [(self.folder / line.strip()).resolve() for line in listing if line.strip()]
        if not files:
            sys.exit(f"Ninja does not know what {target} was made of")
        return files

    def kernel_tests(self) -> dict[str, Path]:
        """Those of tests/cuda that can run on a GPU."""
        names = (self.folder / "tools/gpu_check/kernel_tests.txt").read_text().strip().split(";")
        suffix = "" if self.emulated else "_gpu"
        return {name: self.folder / "bin" / (name + suffix) for name in names}


def portable_flags(command: list[str]) -> list[str]:
    flags, words = [], iter(command[1:])
    for word in words:
        if word in DROPPED_WITH_VALUE:
            next(words)
        elif not DROPPED.match(word):
            flags.append(word)
    return flags


def copy(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(source, target))


def pack_programs(build: Build, bundle: Path) -> None:
    timer = build.folder / "bin" / f"time_operation_{'emulated' if build.emulated else 'gpu'}"
    programs = {f"bin/{name}": build.programs / name for name in ["anyshard", MODULE]}
    programs |= {"bin/time_operation": timer}
    programs |= {f"tests/{name}": test for name, test in build.kernel_tests().items()}
    copies = [copy(program, bundle / name) for name, program in programs.items()]
    output_of("strip", "--strip-unneeded", *copies)
    for name, path in set(re.findall(r"(\S+) => (/.*) \(0x", output_of("ldd", *programs.values()))):
        if name != MODULE and not NOT_PACKED.match(name):
            copy(Path(path), bundle / "lib" / name)
    if build.emulated:
        copy(build.programs / "driver" / "libcuda.so.1", bundle / "lib" / "libcuda.so.1")


def pack_kit(build: Build, kit: Path) -> dict[str, Any]:
    """Copies what a rebuild needs besides a checkout and a compiler, and returns its recipe."""
    link = build.command_for(str((build.programs / MODULE).relative_to(build.folder)))
    archives = [word for word in link if word.endswith(".a")]
    recipe: dict[str, Any] = {
        "linker": "clang++" if "clang" in link[0] else "g++",
        "link_flags": [word for word in link if re.match(r"-fsan|-Wl,(--as|--excl|-z)", word)],
        "archives": [Path(archive).name for archive in archives],
        "include_folders": ["tests/emulator/include", "."] if build.emulated else ["."],
        "flags": {},
        "inputs": {},
        "digests": {},
    }
    for archive in archives:
        copy(build.folder / archive, kit / "archives" / Path(archive).name)
    for target in [word for word in link if word.endswith(".o")]:
        command = build.command_for(target)
        source = Path(command[command.index("-c") + 1])
        recipe["flags"][source.suffix] = portable_flags(command)
        copy(build.folder / target, kit / "objects" / f"{source.name}.o")
        inputs = recipe["inputs"][source.name] = []
        for file in build.inputs_of(target):
            if file.is_relative_to(ROOT) and not file.is_relative_to(build.folder):
                inputs.append(str(file.relative_to(ROOT)))
                recipe["digests"][inputs[-1]] = digest(file)
            elif file.name in ("build_id.h", "nccl.h"):
                copy(file, kit / "include" / file.name)
            elif "absl" in file.parts and not (kit / "include" / "absl").exists():
                # All of it, since an edit may include more.
                headers = Path(*file.parts[: file.parts.index("absl") + 1])
                shutil.copytree(headers, kit / "include" / "absl")
    output_of("strip", "--strip-debug", *(kit / "objects").iterdir())
    return recipe


def pack_scripts(bundle: Path) -> None:
    copy(ROOT / "tools/gpu_check/run", bundle / "run")
    scripts = [*ROOT.glob("tools/gpu_check/*.py"), *(ROOT / name for name in BORROWED)]
    for script in scripts:
        name = script.relative_to(ROOT)
        copy(script, bundle / "python" / name)
        # Otherwise an installed package called `tests` or `tools` would hide these.
        for package in list(name.parents)[:-1]:
            (bundle / "python" / package / "__init__.py").touch()


def compress(bundle: Path) -> Path:
    archive = bundle.with_name(f"{NAME}.tar.gz")
    output_of("tar", "-C", bundle.parent, "--owner=0", "--group=0", "-czf", archive, NAME)
    return archive


def describe(recipe: dict[str, Any]) -> str:
    git = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    version = subprocess.run(git, capture_output=True, text=True).stdout.strip() or "unknown"
    targets = re.findall(r"sm_\d+", " ".join(recipe["flags"][".cu"]))
    return f"{version} for {', '.join(targets) or 'the emulator'}"


def pack(build: Build, folder: Path, most_layers: int) -> Path:
    bundle = folder / NAME
    shutil.rmtree(bundle, ignore_errors=True)
    pack_programs(build, bundle)
    pack_scripts(bundle)
    recipe = pack_kit(build, bundle / "kit")
    manifest = {
        "build": describe(recipe),
        "emulated": build.emulated,
        "cases": list(CASES),
        "sharded_cases": [name for name, case in CASES.items() if case.sharded],
        "module": recipe,
    }
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    # The rest is for tar's own headers.
    room = int(0.995 * MOST_BYTES) - compress(bundle).stat().st_size
    layers = write_trained(bundle / "smollm2", room, most_layers)
    archive = compress(bundle)
    size = archive.stat().st_size
    if size >= MOST_BYTES:
        archive.unlink()
        sys.exit(f"The bundle would take {size} bytes: name fewer ANYSHARD_CUDA_ARCHITECTURES.")
    print(f"Packed {size / 1e6:.1f} MB, with {layers} of SmolLM2's layers.", file=sys.stderr)
    return archive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("folder", type=Path, help="gets the bundle and its archive")
    parser.add_argument("--emulated", action="store_true")
    parser.add_argument("--layers", type=int, default=30, help="of SmolLM2, at most")
    arguments = parser.parse_args()
    build = Build(arguments.build.resolve(), arguments.emulated)
    print(pack(build, arguments.folder.resolve(), arguments.layers))


if __name__ == "__main__":
    main()
