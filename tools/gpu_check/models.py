"""Whole checkpoints against transformers, on the same GPU."""

import re
from collections.abc import Iterator
from functools import partial

from tools.gpu_check.bundle import Bundle
from tools.gpu_check.checks import Check, Job

ON_THREE_RANKS = " on 3 ranks"


def trained(bundle: Bundle) -> dict[str, str]:
    return {f"trained {folder.name}": str(folder) for folder in bundle.trained_models}


def write_references(names: list[str], job: Job) -> None:
    bundle = job.bundle
    # On a GPU, enough for two segments of attention and for widening to pay.
    device, tokens = bundle.sized(("cuda", 400), ("cpu", 10))
    cases = [trained(bundle).get(name, name) for name in names]
    output = job.python("references", device, tokens, bundle.work / "cases", *cases)
    job.figures += re.findall(r"^Reference: .*", output, re.MULTILINE)


def preparation(wanted: list[Check]) -> Check:
    names = list(dict.fromkeys(check.name.removesuffix(ON_THREE_RANKS) for check in wanted))
    return Check("transformers' checkpoints", partial(write_references, names), 400, alone=True)


def compare(name: str, sharded: bool, job: Job) -> None:
    # Here, so that the other stages need no NumPy.
    from tools.gpu_check.logits import Subject

    subject = Subject(job.bundle.work / "cases" / name, job)
    if sharded:
        subject.check_on_three_ranks()
    else:
        subject.check_on_one_rank()


def checks(bundle: Bundle) -> Iterator[Check]:
    # A given model may be large.
    alone, seconds = (True, 600) if bundle.given_models else (False, 180)
    for name in trained(bundle):
        yield Check(name, partial(compare, name, False), seconds, alone)
    for name in bundle.manifest["cases"]:
        yield Check(name, partial(compare, name, False), seconds=180)
    for name in bundle.manifest["sharded_cases"]:
        yield Check(name + ON_THREE_RANKS, partial(compare, name, True), several_ranks=True)
