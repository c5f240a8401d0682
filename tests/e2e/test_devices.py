"""How a command chooses its device, and sizes and shares out emulated GPUs."""

import json
import os
import re
import shutil
import signal
import urllib.request

import psutil
import pytest

from tests.e2e.clients import pids
from tests.support import processes
from tests.support.gpus import EMULATED, SMALL_CACHE, emulated_gpus
from tests.support.processes import Process, Server, eventually, run
from tests.support.published import write_published
from tests.support.rpc import Rpc

MODULE = "libanyshard_cuda.so"
GIB = 1 << 30


def bench(model, *flags, status=0):
    sizes = ["--prefill", 1, "--decode", 0]
    return run("bench", model, *sizes, "--json", *SMALL_CACHE, *flags, status=status)


def check_falls_back(model, reason, *flags, level="warning"):
    assert re.search(reason, bench(model, "--device", "cuda", *flags, status=1).stderr)
    result = bench(model, "--log-format", "json", *flags)
    assert "gpu" not in json.loads(result.stdout)["ranks"][0]
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    [line] = [line for line in lines if "using the CPU" in line["message"]]
    assert re.search(reason, line["message"])
    assert line["level"] == level


def cluster_json(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{server.url}/v1/cluster") as reply:
        return json.load(reply)


@pytest.mark.skipif(shutil.which("nvidia-smi"), reason="this machine has an NVIDIA driver")
def test_no_driver(checkpoint):
    check_falls_back(checkpoint, "there is no NVIDIA driver", level="info")


@pytest.mark.parametrize(
    ("machine", "flags", "reason"),
    [
        ({"ANYSHARD_EMULATOR_DRIVER_VERSION": 11080}, [], r"too old: it supports CUDA 11\.8"),
        ({"count": 0}, [], "finds no GPU"),
        ({"CUDA_VISIBLE_DEVICES": ""}, [], 'CUDA_VISIBLE_DEVICES=""'),
        ({"ANYSHARD_EMULATOR_CAPABILITY": 75}, [], "is sm_75, and sm_80 or later is needed"),
        ({"count": 1}, ["--pp", 2], "the layout has 2 ranks, but there is 1 GPU"),
        ({"ANYSHARD_EMULATOR_NCCL_VERSION": 22605}, [], r"NCCL 2\.26\.5 is too old.* 2\.27\.0"),
    ],
    ids=["old driver", "no GPU", "hidden", "old GPU", "too few", "old NCCL"],
)
def test_unusable_gpus(checkpoint, machine, flags, reason):
    with emulated_gpus(**machine):
        check_falls_back(checkpoint, reason, *flags)


def test_gpus_of_two_generations_go_together_unless_bits_are_promised(checkpoint):
    exact = ["--numerics", "exact"]
    with emulated_gpus(3, ANYSHARD_EMULATOR_LAST_CAPABILITY=90):
        ranks = json.loads(bench(checkpoint).stdout)["ranks"]
        assert sorted(rank["kernels"] for rank in ranks) == ["sm_86", "sm_86", "sm_90"]
        error = bench(checkpoint, *exact, status=1).stderr
        assert re.search(r"GPU 0 .* is sm_86 and GPU 2 .* is sm_90", error)
        bench(checkpoint, *exact, "--tp", 2)

        flags = ["--workers", 1, *exact, *SMALL_CACHE]
        with Server(checkpoint, *flags, command="coordinator") as coordinator:
            join = ["worker", "--coordinator", coordinator.grpc_address]
            with Process(*join, "--gpu", 0):
                coordinator.ready()
                error = run(*join, "--gpu", 2, status=1).stderr
        assert re.search(r"is sm_90 with CUDA [\d.]+, and this coordinator uses sm_86", error)


def test_module_is_found_beside_the_program_and_must_be_of_its_build(checkpoint, tmp_path):
    program, folder = tmp_path / "bin" / "anyshard", tmp_path / "lib" / "anyshard"
    for path in [program.parent, folder]:
        path.mkdir(parents=True)
    shutil.copy(EMULATED / "anyshard", program)
    module = (EMULATED / MODULE).read_bytes()
    other_build, found = re.subn(
        rb"(\d+\.\d+\.\d+ )[0-9a-f]{64}\0", rb"\1" + b"f" * 64 + b"\0", module
    )
    assert found == 1

    def plan(status):
        return run("plan", checkpoint, "--device", "cuda", status=status).stderr

    with emulated_gpus():
        processes.ANYSHARD = program
        check_falls_back(checkpoint, f"there is an NVIDIA driver, but no {MODULE}")
        (folder / MODULE).write_text("damaged")
        assert f"cannot load {folder / MODULE}" in plan(1)
        (folder / MODULE).write_bytes(other_build)
        assert "comes from another build" in plan(1)
        (folder / MODULE).write_bytes(module)
        plan(0)


def test_serve_takes_each_visible_gpu_and_hides_none_from_the_others(checkpoint):
    visible = "GPU-03e0e0e0,1"
    with emulated_gpus(CUDA_VISIBLE_DEVICES=visible), Server(checkpoint, *SMALL_CACHE) as server:
        cluster = cluster_json(server.ready())
        workers = cluster["workers"]
        assert sorted(worker["gpu"]["uuid"][:6] for worker in workers) == ["GPU-01", "GPU-03"]
        assert {worker["device"] for worker in workers} == {"cuda"}
        for worker in workers:
            assert psutil.Process(worker["pid"]).environ()["CUDA_VISIBLE_DEVICES"] == visible
        assert cluster["numerics"] == "fast"
        assert "may vary" in cluster["guarantee"]
        assert re.search(r"GPUs +2 x ", run("status", "--coordinator", server.grpc_address).stdout)


@pytest.mark.parametrize(
    ("flags", "variables", "numerics"),
    [
        (["--enable-deterministic-inference"], {}, "exact"),
        ([], {"VLLM_BATCH_INVARIANT": 1}, "exact"),
        ([], {"SGLANG_ENABLE_DETERMINISTIC_INFERENCE": "true"}, "exact"),
        ([], {"VLLM_BATCH_INVARIANT": 0}, "fast"),
        (["--numerics", "fast"], {"VLLM_BATCH_INVARIANT": 1}, "fast"),
    ],
)
def test_determinism_switches(checkpoint, flags, variables, numerics):
    with emulated_gpus(1, **variables), Server(checkpoint, *SMALL_CACHE, *flags) as server:
        cluster = cluster_json(server.ready())
    assert cluster["numerics"] == numerics
    assert ("unverified on GPU hardware" in cluster["guarantee"]) == (numerics == "exact")


def test_worker_runs_a_rank_on_each_gpu_and_no_stranger_joins_them(checkpoint):
    with (
        emulated_gpus(2),
        Server(checkpoint, "--workers", 2, *SMALL_CACHE, command="coordinator") as coordinator,
        Process("worker", "--coordinator", coordinator.grpc_address) as worker,
        Rpc(coordinator.ready().grpc_address) as rpc,
    ):
        join = ["worker", "--coordinator", coordinator.grpc_address]
        assert "already uses GPU-01" in run(*join, "--gpu", 1, status=1).stderr
        assert "the same --device" in run(*join, "--device", "cpu", status=1).stderr
        assert "there is no GPU 2" in run(*join, "--gpu", 2, status=1).stderr
        assert "does not go with" in run(*join, "--gpu", 1, "--device", "cpu", status=2).stderr

        first = pids(rpc.status())
        assert first == sorted(child.pid for child in psutil.Process(worker.pid).children())
        os.kill(first[0], signal.SIGKILL)

        # The survivor may serve alone before the lost rank is back.
        def is_whole_again():
            ranks = pids(rpc.status())
            children = sorted(child.pid for child in psutil.Process(worker.pid).children())
            return len(ranks) == 2 and first[0] not in ranks and ranks == children

        eventually(lambda: is_whole_again() and rpc.is_serving(), "a new rank")
        worker.popen.kill()
        eventually(lambda: not pids(rpc.status()), "the ranks to end with their parent")


def test_an_integrated_gpu_has_what_its_host_has_available(checkpoint):
    with emulated_gpus(1, memory_mib=1 << 22, ANYSHARD_EMULATOR_INTEGRATED=1):
        [rank] = json.loads(run("plan", checkpoint, "--device", "cuda", "--json").stdout)["ranks"]
    assert 0 < rank["memory_bytes"] < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_plan_sizes_the_gpus_that_are_here_or_named(tmp_path):
    model = write_published("qwen3-30b-a3b", tmp_path)

    def memory(*flags):
        flags += ("--max-num-batched-tokens", 512)  # Otherwise steps grow with the memory.
        ranks = json.loads(run("plan", model, "--json", *flags).stdout)["ranks"]
        return [rank["memory_bytes"] for rank in ranks]

    named = memory("--gpu-memory", "40GiB,40GiB")
    assert all(33 * GIB < size < 35 * GIB for size in named)
    with emulated_gpus(2, memory_mib=40 << 10):
        assert memory() == named
        halved = memory("--mem-fraction-static", 0.45)
        assert halved == [size - 18 * GIB for size in named]
        assert memory("--memory", "1GiB") == [GIB]
        assert memory("--device", "cpu") == [None]


def test_model_that_is_too_large_is_refused_before_any_rank_starts(tmp_path):
    model = write_published("qwen3-30b-a3b", tmp_path)
    with emulated_gpus(1, memory_mib=24 << 10):
        error = bench(model, "--load-format", "dummy", status=1).stderr
    assert re.search(
        r"weights take 56\.\d GiB.* have 20\.\d GiB.* fits with --quantization int4", error
    )


def test_gpu_that_runs_out_of_memory_names_the_sizes(checkpoint):
    with emulated_gpus(1, memory_mib=4096, ANYSHARD_EMULATOR_TAKEN_LATER_MIB=4090):
        error = bench(checkpoint, status=1).stderr
    assert re.search(
        r"GPU 0 .* out of memory: [\d.]+ MiB more .* [\d.]+ [KM]iB of its 4.00 GiB", error
    )
