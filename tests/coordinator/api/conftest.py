import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.coordinator.api import mirror
from tests.support.http_client import web_client
from tests.support.processes import Server

# Each is one token, which the model follows with the next. Any other token starts the script.
SCRIPT = [
    "<think>",
    'Two "cities".',
    "</think>",
    "<tool_call>",
    '\n{"name": "weather", "arguments": {"city": ',
    '"東京"',
    "}}\n",
    '</tool_call>\n<tool_call>\n{"name": "clock", "arguments": {}}\n',
    "</tool_call>",
    "<end>",
]
TEMPLATE = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }};{% endfor %}"
FLAGS = ["--served-model-name", "scripted", "--threads", 1]
FLAGS += ["--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    """A Llama with a token for each byte, whose weights make it reason and call two tools."""
    folder = tmp_path_factory.mktemp("scripted")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(SCRIPT)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    vocabulary, hidden, heads = 256 + len(SCRIPT), 32, 2
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": hidden,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "max_position_embeddings": 32768,
        "eos_token_id": vocabulary - 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    # The one layer adds nothing, so the next token depends on the last alone.
    embedding = np.eye(hidden)[[0] * 256 + list(range(1, len(SCRIPT))) + [0]]
    head = np.random.default_rng(0).normal(0, 0.1, (vocabulary, hidden))
    head[256:] += 8 * np.eye(hidden)[: len(SCRIPT)]
    weights = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": np.ones(hidden)}
    for norm in ["input", "post_attention"]:
        weights[f"model.layers.0.{norm}_layernorm"] = np.ones(hidden)
    for linear in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        weights[f"model.layers.0.{linear}_proj"] = np.zeros((hidden, hidden))
    tensors = {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def scripted_server(scripted_model):
    with Server(scripted_model, *FLAGS) as server:
        yield server.ready()


@pytest.fixture
def web(scripted_server):
    with web_client(scripted_server) as client:
        yield client


@pytest.fixture(scope="session")
def mirror_server(scripted_model, tmp_path_factory):
    """Has two API keys, a short context, and a template that can show what it is given."""
    folder = tmp_path_factory.mktemp("mirror")
    (folder / "template.jinja").write_text(mirror.TEMPLATE + TEMPLATE)
    (folder / "keys").write_text("first\nsecond\n")
    flags = ["--chat-template", folder / "template.jinja", "--api-key-file", folder / "keys"]
    with Server(scripted_model, *FLAGS, *flags, "--max-model-len", 1024) as server:
        yield server.ready()


@pytest.fixture
def keyed(mirror_server):
    with web_client(mirror_server) as client:
        client.headers["Authorization"] = "Bearer first"
        yield client
