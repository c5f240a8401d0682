"""Updates a tiny model's weights again and again under load, and reports memory and descriptors.

Each round overwrites one folder in place, switches to it, and replaces an adapter. Exits with 1 if
a request fails or is answered by the wrong weights, or if descriptors or threads pile up.

    python -m tools.bench.updates --work-dir FOLDER
"""

import argparse
import asyncio
import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from tools.bench.shape import ANYSHARD
from tools.bench.soak import CONFIG, call, idle_cluster, resident_mib

# About 10 MiB of weights, so that one leaked copy would show.
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "eos_token_id": None}
CLIENTS, REPORTS = 4, 10


def write_versions(folder: Path) -> None:
    for seed in range(2):
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(**CONFIG | SIZES)
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.save_pretrained(folder / f"model-{seed}")
        lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(model, lora).save_pretrained(f"{folder}/adapter-{seed}")


async def post(port: int, path: str, **body: Any) -> Any:
    reply = json.loads(await call(port, f"POST {path}", json.dumps(body)))
    if "error" in reply:
        raise SystemExit(f"{path}: {reply['error']}")
    return reply


async def keep_asking(port: int, model: str, answers: dict[Any, Any]) -> None:
    """Versions end with their seed, and equal seeds must give equal answers."""
    while True:
        request = {"prompt": list(range(40)), "temperature": 0, "logprobs": 0, "model": model}
        reply = await post(port, "/v1/completions", **request)
        seeds = (reply["weight_version"][-2:], reply.get("adapter_version", "")[-2:])
        answer = reply["choices"][0]["logprobs"]
        if answers.setdefault(seeds, answer) != answer:
            raise SystemExit(f"two different answers from the weights {seeds}")


async def update(port: int, folder: Path, number: int) -> float:
    """Returns how long the model's update took."""
    for kind, name in [("adapter", "policy"), ("model", "")]:
        shutil.copytree(folder / f"{kind}-{number % 2}", folder / kind, dirs_exist_ok=True)
        start = time.monotonic()
        version = f"{number}/{number % 2}"
        request = {"model_path": kind, "lora_name": name, "weight_version": version}
        await post(port, "/update_weights_from_disk", **request)
    return time.monotonic() - start


async def run(port: int, pid: int, folder: Path, updates: int) -> None:
    print("updates  seconds each  coordinator: MiB  files  threads  workers: MiB  files  threads")
    answers: dict[Any, Any] = {}
    counts = []
    for report in range(REPORTS):
        numbers = range(report * updates // REPORTS, (report + 1) * updates // REPORTS)
        models = ["", "policy"] * (CLIENTS // 2)
        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(keep_asking(port, name, answers)) for name in models]
            seconds = [await update(port, folder, number + 1) for number in numbers]
            for client in clients:
                client.cancel()
        workers = [worker["pid"] for worker in (await idle_cluster(port))["workers"]]
        line, total = f"{numbers.stop:7}  {sum(seconds) / len(seconds):12.3f}", 0
        for pids, width in [([pid], 16), (workers, 12)]:
            files, threads = (
                sum(len(os.listdir(f"/proc/{one}/{kind}")) for one in pids)
                for kind in ["fd", "task"]
            )
            line += f"  {sum(map(resident_mib, pids)):{width}.1f}  {files:5}  {threads:7}"
            total += files + threads
        counts.append(total)
        print(line)
    # Connections that are closing, and gRPC's idle threads, come and go.
    if counts[-1] > counts[0] + updates // 4:
        raise SystemExit("descriptors or threads pile up")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--updates", type=int, default=100)
    arguments = parser.parse_args()
    folder = arguments.work_dir / "updates"
    write_versions(folder)
    log = folder / "server.log"  # A pipe that nobody reads would fill up.
    command: list[str | Path] = [ANYSHARD, "serve", folder / "model-0", "--tp", "2"]
    command += ["--port", "0", "--grpc-port", "0"]
    command += ["--weights-root", folder, "--lora-root", folder]
    command += ["--lora-modules", f"policy={folder / 'adapter-0'}"]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as server:
        try:
            while not (port := re.search(r"curl 'http://[\d.]+:(\d+)/", log.read_text())):
                if server.poll() is not None:
                    raise SystemExit(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.05)
            asyncio.run(run(int(port[1]), server.pid, folder, arguments.updates))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
