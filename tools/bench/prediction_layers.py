"""Measures what a step costs with a prediction layer, and the acceptance at which that pays.

The shapes are Qwen3.5's with all their layers, at a quarter of their width and vocabulary, with
int4 dummy weights. At a temperature of 100 the noise decides nearly every draw, so even random
weights guess right, and each step is as long as it may be. Needs two idle cores:

    python -m tools.bench.prediction_layers
"""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from tests.support.processes import Server
from tests.support.rpc import Rpc
from tools.bench.compare.ratios import Spread
from tools.bench.shape import NO_SPECULATION, WIDTHS

COMMON = {"vocab_size": 62080, "head_dim": 256, "num_key_value_heads": 1}
COMMON |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 4}
SHAPES = {
    "Qwen3.5-27B": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 64,
        "hidden_size": 1280,
        "intermediate_size": 4352,
        "num_attention_heads": 6,
        "linear_num_value_heads": 12,
    },
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 40,
        "hidden_size": 512,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_attention_heads": 4,
        "linear_num_value_heads": 8,
    },
}
FLAGS = ["--load-format", "dummy", *WIDTHS["int4"], "--tp", 1, "--max-model-len", 256]
STEPS = 24


def step_seconds(rpc: Any, guesses: int) -> float:
    request = {
        "prompt": {"token_ids": {"ids": list(range(16))}},
        "max_tokens": 1 + STEPS * (1 + guesses),
        "ignore_eos": True,
        "sampling": {"temperature": 100, "seed": 0},
    }
    before = rpc.status()["speculation"]
    times = [time.perf_counter() for _ in rpc.start("Inference/Generate", request)]
    after = rpc.status()["speculation"]
    passes, checked = (int(after[key]) - int(before[key]) for key in ("passes", "draft_tokens"))
    if checked < 0.9 * guesses * (passes - 1):
        raise SystemExit(f"{passes} steps checked only {checked} guesses, not {guesses} each")
    return (times[-1] - times[0]) / (passes - 1)


def break_even(cost: float, guesses: int) -> float:
    """The chance of each guess at which a step gives `cost` tokens."""
    chances = np.linspace(0, 1, 1001)
    return float(np.interp(cost, np.polyval([1] * (guesses + 1), chances), chances))


def measure(name: str, folder: Path, lengths: list[int], rounds: int) -> None:
    (folder / "config.json").write_text(json.dumps(COMMON | SHAPES[name]))
    with contextlib.ExitStack() as stack:
        clients = {}
        for guesses in [0, *lengths]:
            config = json.dumps({"method": "mtp", "num_speculative_tokens": guesses})
            flags = ["--speculative-config", config] if guesses else NO_SPECULATION
            server = stack.enter_context(Server(folder, *FLAGS, *flags)).ready()
            clients[guesses] = stack.enter_context(Rpc(server.grpc_address))
        seconds = [{k: step_seconds(rpc, k) for k, rpc in clients.items()} for _ in range(rounds)]
    plain = Spread.of(1e3 * each[0] for each in seconds).median
    for guesses in lengths:
        cost = Spread.of(each[guesses] / each[0] for each in seconds)
        even = break_even(cost.median, guesses)
        print(f"| {name} | {plain:.1f} | {guesses} | {cost:.2f} | {even:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guesses", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("| Shape | Plain step, ms | Guesses | Cost of a step | Breaks even at |")
    print("|---|---|---|---|---|")
    for name in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), arguments.guesses, arguments.rounds)


if __name__ == "__main__":
    main()
