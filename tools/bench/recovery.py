"""Kills a worker in mid-answer, and measures the longest gap between two tokens.

Beside it stand the time that the survivors take for a prefill as long as the replayed one, and the
time from a cold start of every process to the same next token. The files stay in the page cache.
Prints medians. Exits with 1 if a token changes. Run it on an idle machine:

    python -m tools.bench.recovery [--model MODEL] [--tp 2] [--spares 0]
"""

import argparse
import contextlib
import itertools
import os
import signal
import statistics
import time
from collections.abc import Iterator
from typing import Any

from tests.support.processes import Process, Server, eventually
from tests.support.rpc import Rpc
from tools.bench.shape import NO_SPECULATION

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The lighthouse keeper wrote down the weather, the ships and the state of the lamp. "


@contextlib.contextmanager
def cluster(model: str, flags: list[Any], workers: list[list[str]]) -> Iterator[Any]:
    """A client of a ready coordinator, with a worker under each command prefix."""
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(model, *NO_SPECULATION, *flags, command="coordinator"))
        for prefix in workers:
            arguments = ["worker", "--coordinator", server.grpc_address]
            stack.enter_context(Process(*arguments, prefix=prefix))
        rpc = stack.enter_context(Rpc(server.ready().grpc_address))
        eventually(lambda: len(rpc.status()["workers"]) == len(workers), "every worker")
        yield rpc


def generate(rpc: Any, prompt: list[int], count: int) -> Iterator[tuple[int, float]]:
    """Greedy tokens and their times of arrival, with no help from the prefix cache."""
    request = {"prompt": {"token_ids": {"ids": prompt}}, "max_tokens": count, "ignore_eos": True}
    options = {"sampling": {"temperature": 0}, "cache_salt": os.urandom(8).hex()}
    call = rpc.start("Inference/Generate", request | options)
    return ((token, time.perf_counter()) for response in call for token in response.token_ids)


def prompt_of(rpc: Any, tokens: int) -> list[int]:
    reply = rpc.start("Inference/Tokenize", {"prompt": {"text": TEXT * (tokens // 8 + 1)}})
    return list(reply.token_ids[:tokens])


def measure(arguments: argparse.Namespace) -> dict[str, float]:
    ranks = sum(map(int, arguments.tp.split(",")))
    setting = (arguments.model, ["--tp", arguments.tp], [list[str]()] * (ranks + arguments.spares))
    with cluster(*setting) as rpc:
        prompt = prompt_of(rpc, arguments.prompt)
        expected = [token for token, _ in generate(rpc, prompt, arguments.tokens)]
        [victim] = [w for w in rpc.status()["workers"] if w.get("rank") == ranks - 1]
        stream = generate(rpc, prompt, arguments.tokens)
        arrivals = list(itertools.islice(stream, arguments.tokens // 2))
        os.kill(victim["registration"]["pid"], signal.SIGKILL)
        arrivals += stream
        if [token for token, _ in arrivals] != expected:
            raise SystemExit("the answer changed")
        gaps = [b - a for (_, a), (_, b) in itertools.pairwise(arrivals)]
        recovery = rpc.status()["recovery"]
        if not (replayed := int(recovery["replayed_tokens"])):
            raise SystemExit("the answer ended before the kill: raise --tokens")
        context = (prompt + expected)[:replayed]
        start = time.perf_counter()
        prefill = next(generate(rpc, context, 1))[1] - start
    start = time.perf_counter()
    with cluster(*setting) as rpc:
        cold = next(generate(rpc, context, 1))[1] - start
    return {
        "replayed tokens": replayed,
        "usual gap, s": statistics.median(gaps),
        "longest gap, s": max(gaps),
        "  of it without a plan, s": recovery["last_pause_seconds"],
        "replayed prefill, s": prefill,
        "longest gap beyond that, s": max(gaps) - prefill,
        "cold restart and prefill, s": cold,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tp", default="2")
    parser.add_argument("--spares", type=int, default=0)
    parser.add_argument("--prompt", type=int, default=500)
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rounds = [measure(arguments) for _ in range(arguments.rounds)]
    print(f"{'':30}{'median':>9}{'least':>9}{'most':>9}")
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"{name:30}{statistics.median(values):9.3f}{min(values):9.3f}{max(values):9.3f}")


if __name__ == "__main__":
    main()
