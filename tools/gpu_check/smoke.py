"""The shortest way from the driver to generated tokens. It needs no PyTorch."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tools.gpu_check import kernels
from tools.gpu_check.bundle import MODULE, SMALL_CACHE, Bundle
from tools.gpu_check.checks import Check, Job, require
from tools.gpu_check.server import Server

PROMPT = "The capital of France is"


def libraries_of(job: Job, program: Path) -> dict[str, str]:
    """Where the loader finds each library that `program` needs."""
    listing = job.run(["ldd", program], job.bundle.environment())
    missing = re.findall(r"(\S+) => not found", listing)
    require(not missing, f"LD_LIBRARY_PATH needs the folder of {', '.join(missing)}")
    return dict(re.findall(r"(\S+) => (/.*) \(0x", listing))


def start(job: Job) -> None:
    """Comes before every stage, and counts the GPUs."""
    bundle = job.bundle
    for name, path in libraries_of(job, bundle.programs / "bin" / MODULE).items():
        if name.startswith(("libcublas.", "libnccl.", "libanyshard")):
            job.note(path)
    output = job.anyshard("plan", bundle.folder / "smollm2", "--device", "cuda", "--json")
    plan, _ = json.JSONDecoder().raw_decode(output[output.index("{") :])
    bundle.gpus = len(plan["ranks"])
    job.note(f"GPUs: {bundle.gpus}")


def generate(model: Path, job: Job, *flags: str) -> tuple[list[int], str]:
    with Server(job, model, "--tp", "1", *SMALL_CACHE, *flags) as server:
        count = job.bundle.sized(24, 4)
        request = {"prompt": PROMPT, "max_tokens": count, "temperature": 0}
        [choice] = server.complete(request)["choices"]
    require(len(choice["token_ids"]) == count, f"{count} tokens were asked for: {choice}")
    return choice["token_ids"], choice["text"]


def with_defaults(model: Path, job: Job) -> None:
    _, text = generate(model, job, "--device", "cuda")
    job.note(f"{PROMPT!r} goes on with {text!r}")


def against_the_cpu(model: Path, job: Job) -> None:
    flags = ["--dtype", "float32", "--numerics", "exact"]
    _, on_gpu = actual = generate(model, job, "--device", "cuda", *flags)
    _, on_cpu = expected = generate(model, job, "--device", "cpu", *flags)
    require(actual == expected, f"the GPU writes {on_gpu!r}, and the CPU {on_cpu!r}")


def checks(bundle: Bundle) -> Iterator[Check]:
    # A given model may take longer than the stage has.
    for model in bundle.trained_models:
        seconds = 300 if bundle.given_models else 45
        alone = bool(bundle.given_models)
        name = model.name
        yield Check(f"{name} generates", partial(with_defaults, model), seconds, alone)
        yield Check(f"{name} agrees with the CPU", partial(against_the_cpu, model), seconds, alone)
    intrinsics = partial(kernels.run_tests, "cuda_intrinsics_test")
    yield Check("tensor cores and copies", intrinsics, seconds=45)
