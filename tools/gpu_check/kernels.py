"""The GoogleTest programs of tests/kernels/cuda, as they are and under compute-sanitizer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from tools.gpu_check.bundle import Bundle, find_tool
from tools.gpu_check.checks import Check, Job, Skip, require

# Their references are computed on the CPU. And after a fault, every later call of a process fails.
SHARDS = 4


def run_tests(
    program: str, job: Job, variables: Mapping[str, str] = {}, prefix: Sequence[str] = ()
) -> None:
    output = job.run(
        [*prefix, job.bundle.programs / "tests" / program],
        {**job.bundle.environment(), **variables},
    )
    passed = re.search(r"^\[  PASSED  \] ([1-9]\d*) tests?", output, re.MULTILINE)
    require(passed, f"{program} ran no test")
    job.note(passed[0] if passed else "")


def shards(bundle: Bundle) -> Iterator[tuple[str, str, dict[str, str]]]:
    for program in bundle.kernel_tests:
        for shard in range(SHARDS):
            variables = {"GTEST_TOTAL_SHARDS": str(SHARDS), "GTEST_SHARD_INDEX": str(shard)}
            yield f"{program} {shard + 1}/{SHARDS}", program, variables


def checks(bundle: Bundle) -> Iterator[Check]:
    for name, program, variables in shards(bundle):
        yield Check(name, partial(run_tests, program, variables=variables))


def sanitize(tool: str, program: str, variables: Mapping[str, str], job: Job) -> None:
    sanitizer = find_tool("compute-sanitizer")
    if sanitizer is None:
        raise Skip("compute-sanitizer is not installed")
    # Some tests make calls that must fail.
    flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    run_tests(program, job, variables, [sanitizer, *flags])


def sanitizers(bundle: Bundle) -> Iterator[Check]:
    if bundle.emulated:
        # Its programs have AddressSanitizer already, and a race shows as a wrong result.
        for name, program, variables in shards(bundle):
            reordered = variables | {"ANYSHARD_EMULATOR_SEED": "2"}
            run = partial(run_tests, program, variables=reordered)
            yield Check(f"another order of threads: {name}", run, optional=True)
        return
    for tool in ["memcheck", "racecheck"]:
        for name, program, variables in shards(bundle):
            run = partial(sanitize, tool, program, variables)
            yield Check(f"{tool}: {name}", run, seconds=90, optional=True)
