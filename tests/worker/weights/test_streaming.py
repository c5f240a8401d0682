"""Workers that lack the files, and so get their slices from the coordinator."""

import contextlib
import shutil
import subprocess

import grpc
import pytest
import torch

from tests.common.quant.float_quantizers import ModelOpt
from tests.common.quant.quantized import MODELS, quantize
from tests.common.quant.quantizers import Awq, Fp8, Gptq, ParoQuant
from tests.e2e.checkpoints import Recipe, write_checkpoint
from tests.e2e.families import heads
from tests.support.processes import Process, Server, eventually
from tests.support.rpc import Rpc
from tests.worker.adapters.adapters import ATTENTION, MLP, write_adapter
from tests.worker.adapters.serving import complete, load, serving

# Every axis divides into thirds.
EVEN = heads(6, 3, 64) | {"hidden_size": 192, "intermediate_size": 768, "vocab_size": 768}


def hiding(folder):
    """A prefix for a command that is to find `folder` empty."""
    script = 'mount -t tmpfs tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    if trial.returncode != 0:
        pytest.skip(f"cannot make a mount namespace here: {trial.stderr.strip()}")
    return prefix


@contextlib.contextmanager
def cluster(model, *flags, worker_flags=(), prefix=()):
    """Three workers in one stage."""
    flags = [*flags, "--tp", 3, "--workers", 3, "--threads", 2, "--max-model-len", 512]
    with contextlib.ExitStack() as stack:
        coordinator = stack.enter_context(Server(model, *flags, command="coordinator"))
        worker = ["worker", "--coordinator", coordinator.grpc_address, *worker_flags]
        for _ in range(3):
            stack.enter_context(Process(*worker, prefix=prefix))
        yield stack.enter_context(Rpc(coordinator.ready().grpc_address))


def await_streamed(rpc, total):
    """The bytes that each worker has streamed, once heartbeats have told of `total`."""

    def probe():
        counts = [int(w["stats"]["weight_bytes_streamed"]) for w in rpc.status()["workers"]]
        return counts if sum(counts) >= total else None

    return eventually(probe, f"{total} bytes to be streamed")


def size(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def check_thirds(rpc, model):
    for count in await_streamed(rpc, size(model)):
        assert 0.3 < count / size(model) < 0.38


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    recipe = Recipe("llama", EVEN, torch.bfloat16)
    return write_checkpoint(recipe, tmp_path_factory.mktemp("root") / "floats")


@pytest.fixture
def no_files(tmp_path):
    (tmp_path / "empty").mkdir()
    return ["--model-path", tmp_path / "empty"]


def test_workers_need_only_the_address(floats):
    root = floats.parent
    adapter = write_adapter(floats, root / "adapter", target_modules=ATTENTION + MLP)
    with serving(floats, tuned=adapter) as rpc:
        plain, tuned = complete(rpc), complete(rpc, "tuned")
    assert plain != tuned

    with cluster(floats, "--lora-root", root, prefix=hiding(root)) as rpc:
        assert complete(rpc) == plain
        check_thirds(rpc, floats)
        load(rpc, "tuned", adapter)
        assert complete(rpc, "tuned") == tuned


def test_quantized_checkpoint(floats, no_files, tmp_path):
    quantize(floats, Gptq(4, 64), model := tmp_path / "quantized")
    with serving(model) as rpc:
        expected = complete(rpc)
    with cluster(model, worker_flags=no_files) as rpc:
        assert complete(rpc) == expected
        check_thirds(rpc, model)
    assert not list(no_files[1].iterdir())


@pytest.mark.full
@pytest.mark.parametrize(
    ("recipe", "codec"),
    [
        ("dense", Awq(64)),
        ("experts", Gptq(4, 64, desc_act=True, unlike=True)),
        ("hybrid", ParoQuant(64)),
        ("latent", Fp8([64, 64])),
        ("stacked", ModelOpt("NVFP4")),
    ],
    ids=["awq", "shuffled g_idx", "rotations", "fp8", "stacked nvfp4"],
)
def test_other_formats(recipe, codec, no_files, tmp_path):
    source = write_checkpoint(MODELS[recipe], tmp_path / "floats")
    quantize(source, codec, model := tmp_path / "quantized")
    with serving(model) as rpc:
        expected = complete(rpc)
    with cluster(model, worker_flags=no_files) as rpc:
        assert complete(rpc) == expected


@pytest.mark.full
def test_some_files_are_at_hand_and_an_update_is_streamed(tmp_path):
    old = write_checkpoint(Recipe("qwen3", many_files=True), tmp_path / "old")
    new = write_checkpoint(Recipe("qwen3"), tmp_path / "new", seed=1)
    expected = {}
    for model in [old, new]:
        with serving(model) as rpc:
            expected[model] = complete(rpc)
    own = shutil.copytree(old, tmp_path / "own")
    for shard in sorted(own.glob("*.safetensors"))[::2]:
        shard.unlink()
    with cluster(old, "--weights-root", tmp_path, worker_flags=["--model-path", own]) as rpc:
        assert complete(rpc) == expected[old]
        rpc.start("Admin/UpdateWeights", {"path": str(new)})
        assert complete(rpc) == expected[new]


def test_a_path_gets_no_file(floats):
    server = Server(floats, "--workers", 1, command="coordinator")
    with server, Rpc(server.grpc_address) as rpc:
        for name in ["config.json", "model.safetensors", str(floats / "model.safetensors")]:
            request = {"file": {"name": name}, "runs": [{"bytes": 8, "count": 1}]}
            with pytest.raises(grpc.RpcError) as caught:
                rpc.start("Files/Read", request)
            assert caught.value.code() == grpc.StatusCode.NOT_FOUND
