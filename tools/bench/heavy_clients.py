"""What one heavy client costs the coordinator, and how long others wait for it.

python -m tools.bench.heavy_clients MODEL

MODEL is a folder with a tokenizer, a chat template and the config of a tiny model.
"""

import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.support.processes import Server

IDS = range(1024)
LIST = {"prompt": ["a"] * 128, "n": 128, "max_tokens": 2}
PRODUCTS = {
    "128 prompts, n 128": LIST,
    "and 1,024 biases": LIST | {"logit_bias": dict.fromkeys(IDS, 1)},
    "and 1,024 stop ids": LIST | {"stop_token_ids": list(IDS)},
    "63 prompts, 64 stop strings": {"prompt": ["a"] * 63, "stop": ["x" * 4096] * 64},
}


def serve(model: str) -> Server:
    flags = ["--load-format", "dummy", "--threads", 1, "--worker-timeout", 600]
    return Server(model, *flags)


def connect(server: Server) -> httpx.Client:
    return httpx.Client(base_url=server.ready().url, timeout=None, trust_env=False)


def peak_mib(server: Server) -> float:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def measure_memory(model: str) -> None:
    for name, request in PRODUCTS.items():
        with serve(model) as server, connect(server) as web:
            before = peak_mib(server)
            web.post("/v1/completions", json=request).raise_for_status()
            print(f"{name}: the peak grows from {before:.0f} to {peak_mib(server):.0f} MiB")


def measure_waits(model: str) -> None:
    message = {"role": "user", "content": "Hi"}
    large = json.dumps({"messages": [message] * 180_000})
    small = {"messages": [message], "max_tokens": 1}
    probes = {
        "/metrics": ("GET", "/metrics", None),
        "a small chat": ("POST", "/v1/chat/completions", small),
        "a chat of 100 KB": ("POST", "/v1/chat/completions", small | {"user": "u" * 100_000}),
    }
    worst = dict.fromkeys(probes, 0.0)
    with serve(model) as server, connect(server) as web, ThreadPoolExecutor(24) as pool:
        load = [pool.submit(web.post, "/v1/chat/completions", content=large) for _ in range(24)]
        while not all(one.done() for one in load):
            for name, (method, path, body) in probes.items():
                start = time.monotonic()
                web.request(method, path, json=body).raise_for_status()
                worst[name] = max(worst[name], time.monotonic() - start)
            time.sleep(0.1)
    for name, wait in worst.items():
        print(f"beside 24 bodies of {len(large) / 1e6:.0f} MB, {name} waits {wait:.2f} s at most")


if __name__ == "__main__":
    measure_memory(sys.argv[1])
    measure_waits(sys.argv[1])
