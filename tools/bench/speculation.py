"""Measures the default speculation against none, on a real chat model.

Each round runs every work on both servers in turn, and checks that their tokens are equal. With
--link, a coordinator and two one-thread workers run in network namespaces, 1 ms apart. With
--llama-lookup, llama.cpp's program of that name does the one-stream works instead, on SmolLM2 in
BF16, with several draft lengths against none. Needs two idle cores:

    python -m tools.bench.speculation MODEL-FOLDER [--link | --llama-lookup PROGRAM]
"""

import argparse
import contextlib
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from tests.support.processes import Server
from tests.support.rpc import Rpc
from tools.bench.compare.gguf_files import write_smollm
from tools.bench.compare.peers import HUGE_PAGES
from tools.bench.compare.ratios import Spread
from tools.bench.scaling import cluster
from tools.bench.scaling_links import linked_pair
from tools.bench.shape import NO_SPECULATION

CODE = '''def read_scores(path):
    """Returns the scores in a file, by name."""
    scores = {}
    with open(path) as lines:
        for line in lines:
            name, _, value = line.strip().partition(",")
            if not name or name.startswith("#"):
                continue
            scores.setdefault(name, []).append(float(value))
    return scores


def best_average(scores, at_least=3):
    """Returns the name with the highest mean, of those that have enough scores."""
    means = {}
    for name, values in scores.items():
        if len(values) >= at_least:
            means[name] = sum(values) / len(values)
    if not means:
        raise ValueError("nobody has enough scores")
    return max(means, key=means.get)
'''
TOPICS = [
    "a lighthouse keeper",
    "the first day of spring",
    "an old bicycle",
    "a night train",
    "learning to swim",
    "a market in the rain",
    "a lost letter",
    "the last bakery in town",
]
FLAGS = {"default": [], "none": NO_SPECULATION}
LLAMA_DRAFT_LENGTHS = [3, 8, 16]  # The first is its default.


@dataclass(frozen=True)
class Work:
    name: str
    prompt: Callable[[int], str]  # Of the stream with this number.
    temperature: float
    tokens: int
    streams: int = 1


def story(number: int) -> str:
    return f"Write a long story about {TOPICS[number % len(TOPICS)]}."


REPEAT = Work("Repeating code", lambda _: f"Repeat this code exactly:\n\n{CODE}", 0, 160)
EDIT = Work(
    "Editing code",
    lambda _: f"{CODE}\nWrite the same code again, but rename `scores` to `marks`.",
    0,
    160,
)
WORKS = [
    REPEAT,
    EDIT,
    Work("Sampled prose", story, 0.8, 160),
    Work("16 streams", story, 0.8, 48, 16),
]


def stream(rpc: Any, work: Work, number: int) -> list[tuple[int, float]]:
    """Each token, and when it came."""
    request = {
        "prompt": {"chat": {"messages": [{"role": "user", "content": work.prompt(number)}]}},
        "max_tokens": work.tokens,
        "ignore_eos": work.streams > 1,
        "sampling": {"temperature": work.temperature, "seed": number},
    }
    return [
        (token, time.perf_counter())
        for response in rpc.start("Inference/Generate", request)
        for token in response.token_ids
    ]


def measure(rpc: Any, work: Work, round_number: int) -> tuple[float, list[list[int]]]:
    """Tokens a second from when every stream has begun, and the tokens."""
    numbers = range(round_number * work.streams, (round_number + 1) * work.streams)
    with ThreadPoolExecutor(work.streams) as pool:
        streams = list(pool.map(lambda number: stream(rpc, work, number), numbers))
    start = max(one[0][1] for one in streams)
    times = [arrival for one in streams for _, arrival in one if arrival > start]
    return len(times) / (max(times) - start), [[token for token, _ in one] for one in streams]


def compare(label: str, servers: dict[str, Any], work: Work, rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in servers}
    before = servers["default"].status()["speculation"]
    for round_number in range(rounds):
        outputs = []
        for name in sorted(servers, reverse=round_number % 2 == 1):
            rate, tokens = measure(servers[name], work, round_number)
            rates[name].append(rate)
            outputs.append(tokens)
        if outputs[0] != outputs[1]:
            raise SystemExit(f"speculation changed the tokens of: {work.name}")
    after = servers["default"].status()["speculation"]
    drawn, passes = (int(after[key]) - int(before[key]) for key in ("tokens", "passes"))
    ratio = Spread.of(a / b for a, b in zip(rates["default"], rates["none"], strict=True))
    cells = [label, work.name, *(f"{Spread.of(rates[name]).median:.1f}" for name in FLAGS)]
    print(f"| {' | '.join(cells)} | {ratio:.2f} | {drawn / passes:.2f} |", flush=True)


def run_locally(stack: contextlib.ExitStack, model: Path, rounds: int) -> None:
    servers = {}
    for name, flags in FLAGS.items():
        server = stack.enter_context(Server(model, "--tp", 1, *flags)).ready()
        servers[name] = stack.enter_context(Rpc(server.grpc_address))
    for work in WORKS:
        compare("One rank", servers, work, rounds)


def run_over_a_link(stack: contextlib.ExitStack, model: Path, rounds: int) -> None:
    pair, _ = linked_pair(stack, "1 ms")
    for layout in (["--tp", "2"], ["--pp", "2"]):
        with contextlib.ExitStack() as clusters:
            servers = {}
            for name, flags in FLAGS.items():
                server, servers[name] = clusters.enter_context(
                    cluster(pair, model, 2, *layout, *flags)
                )
                server.ready()
            compare(f"`{' '.join(layout)}`, 1 ms", servers, REPEAT, rounds)


def llama_rate(program: Path, model: Path, prompt: str, work: Work, draft: int, seed: int) -> float:
    command = [program, "-m", model, "-p", prompt, "--no-escape", "-n", work.tokens, "-c", 1024]
    command += ["--temp", work.temperature, "-s", seed, "-t", 2, "-lm", "none", "-fa", "on"]
    command += ["--spec-draft-n-max", draft]
    run = subprocess.run(
        list(map(str, command)), capture_output=True, check=True, cwd=model.parent, env=HUGE_PAGES
    )
    found = re.search(rb"decoded .* speed: +([\d.]+) t/s", run.stderr)
    if not found:
        raise SystemExit(f"{program} printed no speed")
    return float(found[1])


def run_llama(program: Path, folder: Path, rounds: int) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    with tempfile.TemporaryDirectory() as work_dir:
        model = Path(work_dir) / "model.gguf"
        write_smollm(model, folder, "BF16")
        for work in (work for work in WORKS if work.streams == 1):
            rates: dict[int, list[float]] = {draft: [] for draft in [0, *LLAMA_DRAFT_LENGTHS]}
            for number in range(rounds):
                chat = [{"role": "user", "content": work.prompt(number)}]
                text = tokenizer.apply_chat_template(
                    chat, tokenize=False, add_generation_prompt=True
                )
                for draft in sorted(rates, reverse=number % 2 == 1):
                    rates[draft].append(llama_rate(program, model, str(text), work, draft, number))
            for draft in LLAMA_DRAFT_LENGTHS:
                ratio = Spread.of(a / b for a, b in zip(rates[draft], rates[0], strict=True))
                speeds = " | ".join(f"{Spread.of(rates[each]).median:.1f}" for each in (draft, 0))
                print(f"| llama.cpp, drafts of {draft} | {work.name} | {speeds} | {ratio:.2f} | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--link", action="store_true")
    kinds.add_argument("--llama-lookup", type=Path, metavar="PROGRAM")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("| Layout | Work | Default | None | Ratio | Tokens a step |\n|---|---|---|---|---|---|")
    if arguments.llama_lookup:
        run_llama(arguments.llama_lookup.resolve(), arguments.model.resolve(), arguments.rounds)
        return
    run = run_over_a_link if arguments.link else run_locally
    try:
        with contextlib.ExitStack() as stack:
            run(stack, arguments.model.resolve(), arguments.rounds)
    except pytest.skip.Exception as reason:  # How the tests' namespaces say that they cannot be.
        raise SystemExit(str(reason)) from None


if __name__ == "__main__":
    main()
