import json
import os
import shutil
from pathlib import Path

import pytest

pytest.register_assert_rewrite(
    "tests.coordinator.api.mirror",
    "tests.coordinator.grammar.babbler",
    "tests.coordinator.weights.running",
    "tests.e2e.clients",
    "tests.e2e.logits",
    "tests.e2e.faults.site",
    "tests.e2e.faults.traffic",
    "tests.worker.adapters.adapters",
    "tests.worker.adapters.serving",
    "tests.worker.process.plans",
)

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

os.environ.setdefault("UCX_NET_DEVICES", "lo")
# Tests that name no device mean the CPU, whatever the machine has.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow checks")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("slow: run scripts/test --full")


@pytest.fixture(scope="session")
def real_model():
    """The folder of a small real chat model."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "model.safetensors"]
    return Path(snapshot_download(REAL_MODEL, allow_patterns=patterns, ignore_patterns="*/*"))


@pytest.fixture(scope="session")
def tiny_model(real_model, tmp_path_factory):
    """A very fast model with a real tokenizer, to be run with --load-format dummy."""
    folder = tmp_path_factory.mktemp("tiny")
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(real_model / name, folder)
    config = {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 16,
        "intermediate_size": 300,
        "num_hidden_layers": 3,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "max_position_embeddings": 32768,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
