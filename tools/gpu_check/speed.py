"""Published shapes through `serve` with its default settings, and what bounds them."""

import json
import random
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tests.support.published import BLOCK_FP8, Config, w4a16
from tools.bench.timeline import read_events
from tools.gpu_check.bundle import SMALL_CACHE, Bundle, query_gpus
from tools.gpu_check.checks import Check, Job, Skip, require
from tools.gpu_check.report import table
from tools.gpu_check.server import Server
from tools.gpu_check.shapes import TIMED, TINY, TINY_EXPERTS

# The config of each, and the bytes of a weight with its share of a scale.
FORMATS: dict[str, tuple[Config, float]] = {
    "BF16": ({}, 2),
    "FP8": ({"quantization_config": BLOCK_FP8}, 1 + 4 / 128),
    "int4": ({"quantization_config": w4a16()}, 0.5 + 2 / 128),
}
ROUNDS = 3
# The time of an operation does not depend on how many layers there are.
PROFILED_LAYERS = 2


@dataclass(frozen=True)
class Load:
    prompts: dict[int, int]  # Their length, by the size of the batch.
    prefill: int
    # Decoding is timed as the difference between requests for so many tokens.
    fewer: int
    more: int

    def context(self, batch: int) -> int:
        return self.prompts[batch] + (self.fewer + self.more) // 2


# The largest batch has short prompts, so that it fits beside 61 GB of weights.
ON_GPU = Load({1: 1024, 32: 1024, 256: 128}, prefill=2048, fewer=16, more=112)
EMULATED = Load({1: 3, 3: 2}, prefill=10, fewer=1, more=4)


def weight_counts(config: Config, batch: int) -> tuple[float, int]:
    """The weights that a step reads in its layers, if experts are chosen at random; the head's."""
    hidden, dim = config["hidden_size"], config["head_dim"]
    attention = 2 * (config["num_attention_heads"] + config["num_key_value_heads"]) * dim
    width = config["intermediate_size"]
    if experts := config.get("num_experts"):
        unchosen = (1 - config["num_experts_per_tok"] / experts) ** batch
        width = experts * (1 - unchosen) * config["moe_intermediate_size"]
    layers = config["num_hidden_layers"] * hidden * (attention + 3 * width)
    return layers, config["vocab_size"] * hidden


def bytes_of_step(config: Config, weight_bytes: float, batch: int, context: int) -> float:
    layers, head = weight_counts(config, batch)
    cache = config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * config["head_dim"]
    return float(layers * weight_bytes + 2 * head + 2 * cache * batch * context)


def require_room(job: Job, config: Config, weight_bytes: float) -> None:
    """Skips a shape that this GPU is too small for."""
    layers, head = weight_counts(config, batch=1 << 20)
    needed = layers * weight_bytes + 4 * head
    sizes = job.bundle.sized(re.findall(r"\d+", " ".join(query_gpus("memory.total"))), [])
    if sizes and needed > 0.8 * int(sizes[0]) * 2**20:
        raise Skip(f"its weights take {needed / 2**30:.0f} GiB, and the GPU has {sizes[0]} MiB")


def serve(job: Job, model: Path, *flags: object) -> Server:
    # The emulator's memory is the host's.
    cache = job.bundle.sized([], SMALL_CACHE)
    usual = ["--load-format", "dummy", "--device", "cuda", "--tp", 1, *cache]
    # Random weights repeat themselves, so speculation would flatter them.
    return Server(job, model, *usual, "--speculative-config", "none", *flags)


def make_prompts(config: Config, count: int, length: int, seed: int) -> list[list[int]]:
    draw = random.Random(seed)
    return [draw.choices(range(config["vocab_size"]), k=length) for _ in range(count)]


def seconds_for(server: Server, prompts: list[list[int]], tokens: int) -> float:
    start = time.perf_counter()
    reply = server.complete({"prompt": prompts, "max_tokens": tokens})
    seconds = time.perf_counter() - start
    require(reply["usage"]["completion_tokens"] == len(prompts) * tokens, "tokens are missing")
    return seconds


def share(part: float, whole: float | None) -> str:
    return f"{part / whole:.2f}" if whole else "-"


class Shape:
    def __init__(self, bundle: Bundle, name: str) -> None:
        self.name = name
        self.load = bundle.sized(ON_GPU, EMULATED)
        config = TIMED[name] | {"max_position_embeddings": 32768}
        tiny = TINY | (TINY_EXPERTS if "num_experts" in config else {})
        self.config = config | bundle.sized({}, tiny)
        self.baselines: dict[str, Any] = {}

    def measure_baselines(self, job: Job) -> None:
        require_room(job, self.config, weight_bytes=2)
        load, device = self.load, job.bundle.sized("cuda", "cpu")
        config = job.bundle.write_config(self.name, self.config) / "config.json"
        batches = [f"{batch}:{load.context(batch)}" for batch in load.prompts]
        output = job.python("baselines", device, config, load.prefill, *batches)
        self.baselines = json.loads(re.findall(r"^\{.*", output, re.MULTILINE)[-1])
        job.note(f"a copy moves {self.baselines['copy'] / 1e9:.0f} GB/s, read and written")
        job.note(f"cuBLAS alone prefills {self.baselines['matmuls']:.0f} tokens/s")
        for batch, rate in self.baselines["decode"].items():
            job.note(f"PyTorch under a CUDA graph decodes {rate:.1f} tokens/s, {batch} at a time")
        problems = re.findall(r"^PyTorch cannot .*", output, re.MULTILINE)
        require(not problems, "; ".join(problems))

    def measure(self, format_name: str, job: Job) -> None:
        quantization, weight_bytes = FORMATS[format_name]
        config, load = self.config | quantization, self.load
        require_room(job, config, weight_bytes)
        start = time.monotonic()
        with serve(job, job.bundle.write_config(f"{self.name} {format_name}", config)) as server:
            job.note(f"ready after {time.monotonic() - start:.1f} s")
            # The first of each kind of step loads kernels, and is left out.
            prompts = make_prompts(config, 1 + ROUNDS, load.prefill, seed=0)
            _, *times = [seconds_for(server, [prompt], 1) for prompt in prompts]
            rate = load.prefill / statistics.median(times)
            job.note(
                f"prefill of {load.prefill}: {rate:.0f} tokens/s, "
                f"{share(rate, self.baselines.get('matmuls'))} of cuBLAS alone in BF16"
            )
            for batch in load.prompts:
                job.note(self._decode(server, batch, weight_bytes))
            replays = server.await_replays(lambda counts: all(counts.values()))
            job.note(f"{sum(replays.values())} of {server.steps()} steps replayed a CUDA graph")

    def _decode(self, server: Server, batch: int, weight_bytes: float) -> str:
        load, scheduler = self.load, server.cluster()["scheduler"]
        what = f"decode of {batch} at a context of {load.context(batch)}"
        if batch * -(-(load.prompts[batch] + load.more) // 16) > scheduler["pages"]:
            return f"{what}: the KV cache is too small"
        prompts = make_prompts(self.config, batch, load.prompts[batch], seed=batch)
        # This puts the prompts in the prefix cache, and captures the graphs.
        for _ in range(2):
            seconds_for(server, prompts, load.fewer)
        step = statistics.median(
            seconds_for(server, prompts, load.more) - seconds_for(server, prompts, load.fewer)
            for _ in range(ROUNDS)
        ) / (load.more - load.fewer)
        bandwidth = bytes_of_step(self.config, weight_bytes, batch, load.context(batch)) / step
        pytorch = self.baselines.get("decode", {}).get(str(batch))
        return (
            f"{what}: {batch / step:.1f} tokens/s, {1e3 * step:.2f} ms a step, "
            f"{bandwidth / 1e9:.0f} GB/s, {share(bandwidth, self.baselines.get('copy'))} of a "
            f"copy, {share(batch / step, pytorch)} of PyTorch in BF16"
        )

    def profile(self, format_name: str, job: Job) -> None:
        layers = min(PROFILED_LAYERS, self.config["num_hidden_layers"])
        config = self.config | FORMATS[format_name][0] | {"num_hidden_layers": layers}
        model = job.bundle.write_config(f"{self.name} {format_name} profiled", config)
        load, file = self.load, job.scratch / "profile.json"
        with serve(job, model, "--profile", file) as server:
            # Twice, so that the medians leave out the loading of kernels.
            for seed in range(2):
                seconds_for(server, make_prompts(config, 1, load.prefill, seed), 1)
            for batch, length in load.prompts.items():
                prompts = make_prompts(config, batch, length, seed=batch + 1)
                for tokens in [1, load.fewer + load.more // 4]:
                    seconds_for(server, prompts, tokens)
        columns = [("decode", batch) for batch in load.prompts]
        columns.append(("prefill", min(load.prefill, 512)))
        job.note(kernel_table(file, columns))


def kernel_table(profile: Path, columns: list[tuple[str, int]]) -> str:
    """A row for each operation and shape, and a column for each kind and size of step."""
    times: defaultdict[str, defaultdict[tuple[str, int], list[int]]]
    times = defaultdict(lambda: defaultdict(list))
    step, block = ("", 0), ""
    for event in read_events(profile):
        kind, sizes = event.get("cat"), event.get("args", {})
        if kind == "step":
            step, block = (event["name"], sizes["tokens"]), ""
        elif kind == "block":
            block = event["name"]
        elif kind == "kernel" and step in columns:
            shape = [str(sizes[name]) for name in ("inputs", "outputs") if name in sizes]
            times[f"{block} {event['name']} {'x'.join(shape)}".strip()][step].append(event["dur"])
    for column in columns:
        require(any(column in row for row in times.values()), f"no step was a {column}")
    medians = {
        name: {key: statistics.median(spans) for key, spans in row.items()}
        for name, row in times.items()
    }
    # Some operations do next to nothing, so theirs is the time of a launch and a wait.
    overhead = min(median for row in medians.values() for median in row.values())
    rows = [
        [name, *(f"{row[key] - overhead:.0f}" if key in row else "" for key in columns)]
        for name, row in medians.items()
    ]
    heading = f"Median microseconds a call, less the {overhead:.0f} of the shortest:\n"
    return heading + table([["", *(f"{kind} {tokens}" for kind, tokens in columns)], *rows])


def checks(bundle: Bundle) -> Iterator[Check]:
    shapes = [Shape(bundle, name) for name in TIMED]
    for shape in shapes:
        yield Check(f"{shape.name} in PyTorch", shape.measure_baselines, alone=True)
        for name in FORMATS:
            yield Check(f"{shape.name} {name}", partial(shape.measure, name), 240, alone=True)
    for shape in shapes:
        for name in FORMATS:
            yield Check(f"{shape.name} {name} kernels", partial(shape.profile, name), alone=True)
