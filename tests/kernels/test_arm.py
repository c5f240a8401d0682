"""The kernel tests, compiled for 64-bit Arm and run under qemu-user."""

import json
import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import ROOT
from tests.support.tools import tool

pytestmark = pytest.mark.full

LIBRARIES = [
    *["libabsl-dev", "libgmock-dev", "libgtest-dev", "libhwy-dev", "libhwy1"],
    *["nlohmann-json3-dev"],
]
SOURCES = [
    *["kernels/cpu/*.cc", "kernels/reference/*.cc", "common/base/*.cc"],
    *["tests/kernels/*_test.cc", "tests/kernels/device.cc"],
]
FLAGS = ["-std=c++20", "-ffp-contract=off"]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def unpack_libraries(folder):
    """From this machine's mirrors, without telling its package manager of Arm."""
    (folder / "lists/partial").mkdir(parents=True)
    settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::Cache={folder}"]
    settings += [f"Dir::State::Lists={folder}/lists", "Dir::State::status=/dev/null"]
    apt = [tool("apt-get"), *(f"-o{setting}" for setting in settings)]
    subprocess.run([*apt, "update"], capture_output=True)
    download = subprocess.run([*apt, "download", *LIBRARIES], cwd=folder, capture_output=True)
    if download.returncode != 0:
        pytest.skip(f"this machine's mirrors lack Arm packages: {download.stderr[-200:]!r}")
    for package in folder.glob("*.deb"):
        run("dpkg", "--extract", package, folder)
    return folder / "usr"


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    if platform.machine() == "aarch64":
        pytest.skip("kernels_test itself runs the Arm kernels here")
    compiler, qemu = tool("aarch64-linux-gnu-g++"), tool("qemu-aarch64")
    folder = tmp_path_factory.mktemp("arm")
    usr = unpack_libraries(folder)
    libraries = usr / "lib/aarch64-linux-gnu"

    def compile_one(source):
        name = source.relative_to(ROOT)
        target = folder / f"{'_'.join(name.parts)}.o"
        level = "-O0" if name.parts[0] == "tests" else "-O2"
        includes = [f"-I{ROOT}", "-isystem", "usr/include"]
        launcher = filter(None, [shutil.which("ccache")])
        run(*launcher, compiler, *FLAGS, level, *includes, "-c", source, "-o", target, cwd=folder)
        return target

    sources = [file for pattern in SOURCES for file in ROOT.glob(pattern)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, [file for file in sources if "avx" not in file.name]))
    archives = [*libraries.glob("libabsl_*.a"), libraries / "libgtest_main.a"]
    linked = ["-Wl,--start-group", *archives, "-lgmock", "-lgtest", "-lhwy", "-Wl,--end-group"]
    program = folder / "kernels_test"
    run(compiler, *objects, f"-L{libraries}", *linked, "-o", program)
    system = ["-L", "/usr/aarch64-linux-gnu", "-E", f"LD_LIBRARY_PATH={libraries}"]

    def sets_that_pass(cpu, tests):
        report = folder / f"{cpu}.json"
        flags = [f"--gtest_filter={tests}", f"--gtest_output=json:{report}", "--gtest_brief=1"]
        run(qemu, "-cpu", cpu, *system, program, *flags)
        suites = json.loads(report.read_text())["testsuites"]
        return {test.get("value_param") for suite in suites for test in suite["testsuite"]} - {None}

    return sets_that_pass


def test_kernels_pass_on_a_cpu_with_dot_products(emulate):
    # The third set is the portable one, which the others are compared with anyway.
    assert emulate("neoverse-n1", "-*/2") == {"neon-dot", "neon"}


def test_an_older_cpu_is_not_given_them(emulate):
    assert emulate("cortex-a53", "*MatMulTest.AgreesWithTheReference*") == {"neon", "portable"}
