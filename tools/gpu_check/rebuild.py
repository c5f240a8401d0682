"""Builds the CUDA module again from a checkout, with the objects and headers in the bundle."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.gpu_check.bundle import MODULE, find_tool, query_gpus, wheels
from tools.gpu_check.checks import Failure, Job, require
from tools.gpu_check.smoke import libraries_of

KERNELS = "kernels/cuda/"
# The bundle's programs were compiled against these, and against all headers outside the folder.
INTERFACE = {KERNELS + name for name in ["cuda_backend.h", "options.h", "tuning.h"]}


def digest(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else None


def for_this_gpu(flags: list[str], capabilities: Iterable[int]) -> list[str]:
    """Keeps the code that these GPUs would run. Each other architecture takes as long again."""
    targets = {flag: re.fullmatch(r"-gencode=.*,code=sm_(\d+)", flag) for flag in flags}
    built = {int(match[1]): flag for flag, match in targets.items() if match}
    needed = set()
    for capability in capabilities:
        usable = [target for target in built if capability // 10 * 10 <= target <= capability]
        if not usable:
            return flags
        needed.add(built[max(usable)])
    return [flag for flag in flags if not needed or flag in needed or "-gencode" not in flag]


def compilers(job: Job) -> tuple[list[str], list[str]]:
    """The commands for .cu and for .cc files."""
    recipe = job.bundle.manifest["module"]
    name = job.bundle.sized("nvcc", recipe["linker"])
    compiler = find_tool(name)
    if compiler is None:
        raise Failure(f"{name} is not installed")
    if job.bundle.emulated:
        return [compiler, *recipe["flags"][".cu"]], [compiler, *recipe["flags"][".cc"]]
    capabilities = [int(line.replace(".", "")) for line in query_gpus("compute_cap")]
    command = [compiler, *for_this_gpu(recipe["flags"][".cu"], capabilities)]
    # A toolkit may leave cuBLAS and its headers to PyTorch's packages.
    command += [f"-Xcompiler=-idirafter,{folder / 'include'}" for folder in wheels()]
    return command, command


def rebuild(checkout: Path, job: Job) -> None:
    bundle = job.bundle
    recipe, kit = bundle.manifest["module"], bundle.folder / "kit"
    changed = {name for name, old in recipe["digests"].items() if digest(checkout / name) != old}
    frozen = [name for name in changed if name in INTERFACE or KERNELS not in name]
    require(not frozen, f"{', '.join(sorted(frozen))} changed: pack the bundle again")

    for_cu, for_cc = compilers(job)
    includes = [f"-I{checkout / folder}" for folder in recipe["include_folders"]]
    includes += ["-isystem", str(kit / "include")]
    sources = sorted([*checkout.glob(f"{KERNELS}*.cu"), *checkout.glob(f"{KERNELS}*.cc")])
    stale = [
        source
        for source in sources
        if source.name not in recipe["inputs"] or changed & set(recipe["inputs"][source.name])
    ]
    job.note(f"compiling {', '.join(source.name for source in stale) or 'nothing'}")

    def object_of(source: Path) -> Path:
        if source not in stale:
            return kit / "objects" / f"{source.name}.o"
        output = job.scratch / f"{source.name}.o"
        command = for_cu if source.suffix == ".cu" else for_cc
        job.run([*command, *includes, "-c", source, "-o", output], os.environ)
        return output

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(object_of, sources))

    # The program takes the module from its own folder, and the tests from LD_LIBRARY_PATH.
    programs = bundle.work / "rebuilt"
    programs.mkdir()
    shutil.copy(bundle.anyshard, programs)
    archives = [kit / "archives" / name for name in recipe["archives"]]
    libraries = libraries_of(job, bundle.programs / MODULE).values()
    link = [recipe["linker"], "-shared", f"-Wl,-soname,{MODULE}", *recipe["link_flags"]]
    job.run([*link, "-o", programs / MODULE, *objects, *archives, *libraries], os.environ)
    bundle.programs = programs
