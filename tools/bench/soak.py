"""Sends many short requests to a tiny model, and reports memory and pages along the way.

Half are streamed, and one in twenty hangs up early. Exits with 1 if a request is lost or a page
stays in use.

    python -m tools.bench.soak --work-dir FOLDER
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import time
from pathlib import Path
from typing import Any

from tools.bench.shape import ANYSHARD

CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 256,
}
FLAGS = ["--load-format", "dummy", "--tp", "2", "--max-num-seqs", "64"]
CLIENTS, TOKENS, ROUNDS = 100, 8, 10


async def call(port: int, line: str, body: str = "", hang_up: bool = False) -> bytes:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{line} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    await reader.readuntil(b"\r\n\r\n")
    reply = b"" if hang_up else await reader.read()
    writer.close()
    return reply


async def complete(port: int, index: int) -> None:
    stream, hang_up = index % 2 == 0, index % 20 == 0
    request = {
        "prompt": random.Random(index).choices(range(512), k=1 + index % 40),
        "max_tokens": 200 if hang_up else TOKENS,
        "ignore_eos": True,
        "logprobs": 2,
        "stream": stream,
    }
    reply = await call(port, "POST /v1/completions", json.dumps(request), hang_up)
    parts = re.findall(rb"data: (\{.*)", reply) if stream else [reply]
    choices = [choice for part in parts for choice in json.loads(part).get("choices", [])]
    if not hang_up and sum(len(choice["logprobs"]["tokens"]) for choice in choices) != TOKENS:
        raise SystemExit(f"request {index} was lost: {reply!r}")


async def idle_cluster(port: int) -> Any:
    deadline = time.monotonic() + 30
    while True:
        cluster = json.loads(await call(port, "GET /v1/cluster"))
        if not any(cluster["scheduler"][key] for key in ["running", "waiting", "pages_in_use"]):
            return cluster
        if time.monotonic() > deadline:
            raise SystemExit(f"the server does not become idle: {cluster['scheduler']}")
        await asyncio.sleep(0.05)


def resident_mib(pid: int) -> float:
    match = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert match is not None
    return int(match[1]) / 1024


async def soak(port: int, pid: int, requests: int) -> None:
    print("requests  seconds  coordinator MiB  workers MiB  pages in use  pages cached")
    start = time.monotonic()
    for done in range(1, ROUNDS + 1):
        indexes = range((done - 1) * requests // ROUNDS, done * requests // ROUNDS)

        async def client(own: range) -> None:
            for index in own:
                await complete(port, index)

        await asyncio.gather(*(client(indexes[i::CLIENTS]) for i in range(CLIENTS)))
        cluster = await idle_cluster(port)
        workers = sum(resident_mib(worker["pid"]) for worker in cluster["workers"])
        pages = cluster["scheduler"]
        print(
            f"{indexes.stop:8}  {time.monotonic() - start:7.1f}  {resident_mib(pid):15.1f}  "
            f"{workers:11.1f}  {pages['pages_in_use']:12}  {pages['pages_cached']:12}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--requests", type=int, default=20_000)
    arguments = parser.parse_args()
    model = arguments.work_dir / "soak"
    model.mkdir(parents=True, exist_ok=True)
    (model / "config.json").write_text(json.dumps(CONFIG))
    log = model / "server.log"  # A pipe that nobody reads would fill up.
    command = [str(ANYSHARD), "serve", str(model), "--port", "0", "--grpc-port", "0", *FLAGS]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as server:
        try:
            while not (port := re.search(r"curl 'http://[\d.]+:(\d+)/", log.read_text())):
                if server.poll() is not None:
                    raise SystemExit(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.05)
            asyncio.run(soak(int(port[1]), server.pid, arguments.requests))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
