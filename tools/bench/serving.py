"""Measures serving through HTTP on the Qwen3-0.6B shape with int4 weights.

Prints the median of each figure and of each round's ratio. Run it on an idle machine:

    python -m tools.bench.serving --work-dir FOLDER
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tools.bench.shape import ANYSHARD, NO_SPECULATION, QWEN3_0_6B, WIDTHS, bench, write_config

FLAGS = ["--load-format", "dummy", *WIDTHS["int4"]]
STREAMS, PROMPT, DECODE, PREFIX = 16, 16, 128, 2000


@contextmanager
def serving(model: Path, *flags: str) -> Iterator[int]:
    """Gives the HTTP port of a server that is ready."""
    command = [str(ANYSHARD), "serve", str(model), "--port", "0", "--grpc-port", "0"]
    with subprocess.Popen(
        [*command, *NO_SPECULATION, *flags], stderr=subprocess.PIPE, text=True
    ) as server:
        assert server.stderr is not None
        try:
            log = ""
            while (
                not (port := re.search(r"HTTP on http://\S+:(\d+)", log))
                or " ready: qwen3" not in log
            ):
                if not (line := server.stderr.readline()):
                    raise SystemExit(f"the server did not start:\n{log}")
                log += line
            yield int(port[1])
        finally:
            server.terminate()


def random_ids(count: int) -> list[int]:
    return random.choices(range(QWEN3_0_6B["vocab_size"]), k=count)


async def arrival_times(port: int, prompt: list[int], tokens: int, model: str = "") -> list[float]:
    request = {"prompt": prompt, "temperature": 0, "ignore_eos": True}
    return await time_stream(port, tokens, request | ({"model": model} if model else {}))


async def time_stream(port: int, tokens: int, request: dict[str, Any]) -> list[float]:
    """Streams a completion. The client is a bare socket, since it shares the server's cores."""
    body = json.dumps(request | {"max_tokens": tokens, "stream": True, "return_token_ids": True})
    head = "POST /v1/completions HTTP/1.0\r\nContent-Type: application/json\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    times: list[float] = []
    async for line in reader:
        if line.startswith(b"data: {"):
            ids = json.loads(line[6:])["choices"][0].get("token_ids") or []
            times += [time.perf_counter()] * len(ids)
    writer.close()
    if len(times) != tokens:
        raise SystemExit(f"a stream had {len(times)} tokens, not {tokens}")
    return times


async def decode_rate(port: int, streams: int, models: Sequence[str] = ("",)) -> float:
    runs = await asyncio.gather(
        *(
            arrival_times(port, random_ids(PROMPT), DECODE + 1, models[i % len(models)])
            for i in range(streams)
        )
    )
    return rate_of(runs)


def rate_of(runs: Sequence[list[float]]) -> float:
    """From the last stream's first token to the end, as `anyshard bench` counts."""
    start = max(run[0] for run in runs)
    later = [moment for run in runs for moment in run if moment > start]
    return len(later) / (max(later) - start)


async def first_token_ms(port: int, prefix: list[int]) -> float:
    start = time.perf_counter()
    return ((await arrival_times(port, prefix + random_ids(PROMPT), 1))[0] - start) * 1e3


def measure(model: Path) -> dict[str, float]:
    figures = {}
    with serving(model, *FLAGS) as port:
        asyncio.run(first_token_ms(port, []))  # Warms up.
        prefix = random_ids(PREFIX)
        figures["first token, cold, ms"] = cold = asyncio.run(first_token_ms(port, prefix))
        figures["first token, cached, ms"] = warm = asyncio.run(first_token_ms(port, prefix))
        figures["1 stream"] = one = asyncio.run(decode_rate(port, 1))
        figures["16 streams"] = many = asyncio.run(decode_rate(port, STREAMS))
    report = bench(model, *FLAGS, "--prefill", PROMPT, "--decode", DECODE, "--batch", STREAMS)
    figures["bench --batch 16"] = engine = report["decode_tokens_per_s"]
    for flag in ["--tp", "--pp"]:
        with serving(model, *FLAGS, flag, "2") as port:
            asyncio.run(first_token_ms(port, []))
            figures[f"16 streams, {flag} 2"] = asyncio.run(decode_rate(port, STREAMS))
    return figures | {
        "cold / cached": cold / warm,
        "16 streams / 1 stream": many / one,
        "16 streams / bench": many / engine,
        "--pp 2 / --tp 2": figures["16 streams, --pp 2"] / figures["16 streams, --tp 2"],
    }


def print_medians(rounds: list[dict[str, float]]) -> None:
    print("| Figure | Median | Lowest | Highest |\n|---|---|---|---|")
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(
            f"| {name} | {statistics.median(values):.2f} | {min(values):.2f} | {max(values):.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    random.seed(0)
    print_medians([measure(write_config(args.work_dir)) for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
