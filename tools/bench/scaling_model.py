"""Asks the planner's cost model, through the program estimate_layout, and projects with it."""

import json
import math
import subprocess
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from tools.bench.scaling_links import Link
from tools.bench.shape import ANYSHARD

ESTIMATE_LAYOUT = ANYSHARD.with_name("estimate_layout")
FAST_LINK = Link("25 Gbit/s", 20e-6, 25e9 / 8, "assumed, for the projection")
WORKER_COUNTS = [8, 32]


def llama(layers: int, hidden: int, width: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": hidden // 128,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "dtype": "bfloat16",
    }


SHAPES = {"Llama-3.1-8B": llama(32, 4096, 14336), "Llama-3.1-70B": llama(80, 8192, 28672)}


@dataclass(frozen=True)
class Speed:
    """Of one thread."""

    bytes_per_second: float
    products_per_second: float

    def __str__(self) -> str:
        return (
            f"{self.bytes_per_second / 1e9:.1f} GB/s and "
            f"{self.products_per_second / 1e9:.0f} G multiply-adds a second"
        )


def estimate(config: Any, speed: Speed, link: Link, widths: list[int], workers: int = 0) -> Any:
    """For stages of those widths or, without any, for the automatic layout of `workers`."""
    request = {
        "config": config,
        "workers": workers or sum(widths),
        "stage_widths": widths,
        "worker": asdict(speed),
        "link": {"latency_seconds": link.round_trip_s / 2, "bytes_per_second": link.bytes_per_s},
    }
    result = subprocess.run(
        [ESTIMATE_LAYOUT], input=json.dumps(request), capture_output=True, text=True
    )
    if result.returncode != 0:
        raise SystemExit(f"estimate_layout failed:\n{result.stderr}")
    return json.loads(result.stdout)["chosen"]


def fit(config: Any, speed: Speed, decode: float, prefill: float) -> Speed:
    """The speed, searched from `speed`, at which one worker has those tokens a second."""
    for _ in range(50):
        one = estimate(config, speed, FAST_LINK, [1])
        misses = decode / one["decode_tokens_per_s"], prefill / one["prefill_tokens_per_s"]
        if all(math.isclose(miss, 1, rel_tol=0.002) for miss in misses):
            return speed
        speed = Speed(speed.bytes_per_second * misses[0], speed.products_per_second * misses[1])
    raise SystemExit(
        f"no speed makes the cost model decode {decode:.1f} and prefill {prefill:.1f} tokens a "
        "second: measure on an idle machine"
    )


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def figures(layout: Any) -> str:
    return " / ".join(figure(layout[f"{w}_tokens_per_s"]) for w in ["decode", "prefill", "batch"])


def stages(layout: Any) -> str:
    runs = [(len(list(run)), width) for width, run in groupby(sorted(layout["stage_widths"]))]
    return " + ".join(f"{count}x{width}" for count, width in runs)


def print_projection(speed: Speed, links: list[Link]) -> None:
    print(
        "Projection, not a measurement: the cost model for int4 weights on one-thread workers of\n"
        "the fitted speed, each with a machine and a link of its own. Tokens a second, as\n"
        "decode / prefill / decode of 16 streams. A layout is given as stages x ranks.\n"
    )
    print("| Shape | Workers | Link | Tensor | Pipeline | Automatic | Its layout |")
    print("|---|---|---|---|---|---|---|")
    for name, config in SHAPES.items():
        print(f"| {name} | 1 | | {figures(estimate(config, speed, FAST_LINK, [1]))} | | | |")
        for count in WORKER_COUNTS:
            for link in links:
                layouts = [
                    estimate(config, speed, link, widths, count)
                    for widths in ([count], [1] * count, [])
                ]
                cells = [name, str(count), link.name, *map(figures, layouts), stages(layouts[-1])]
                print(f"| {' | '.join(cells)} |")
