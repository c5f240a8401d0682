"""Vectors of small random embedding models, against sentence-transformers."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.e2e.checkpoints import Recipe, edit_json, random_model
from tests.e2e.clients import pids, serving
from tests.support.processes import eventually, run
from tests.support.rpc import as_dict

TEXTS = ["a", "What is the capital of Peru?", "渡轮 😀", "Tides come twice a day. " * 9]
FLAGS = ["--dtype", "float32", "--threads", 1, "--kv-cache-memory-bytes", "64MiB"]
FLAGS += ["--max-model-len", 4096]
MODES = {"lasttoken": "lasttoken", "mean": "mean_tokens", "cls": "cls_token"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """As Qwen3-Embedding-8B is published: no prefix, no head, and an end token after each text."""
    folder = tmp_path_factory.mktemp("embedder")
    random_model(Recipe("qwen3", {"vocab_size": 259})).model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", 256)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def embedder(base, folder, mode, modules=("Pooling", "Normalize")):
    """With the files that versions of sentence-transformers up to 5 wrote."""
    shutil.copytree(base, folder)
    listed = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{name}" if i else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for i, name in enumerate(["Transformer", *modules])
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    flags = {f"pooling_mode_{flag}": name == mode for name, flag in MODES.items()}
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(
        json.dumps(flags | {"word_embedding_dimension": 74})
    )
    return folder


def embed(rpc, inputs, **fields):
    prompts = [
        {"text": one} if isinstance(one, str) else {"token_ids": {"ids": one}} for one in inputs
    ]
    reply = rpc.start("Inference/Embed", {"inputs": prompts, **fields})
    return np.array([embedding.values for embedding in reply.embeddings], np.float32), reply.usage


@pytest.mark.parametrize(
    ("mode", "normalizes"), [("lasttoken", True), ("mean", True), ("mean", False), ("cls", False)]
)
def test_vectors_agree_with_sentence_transformers(base, tmp_path, mode, normalizes):
    folder = embedder(base, tmp_path / "model", mode, ["Pooling", "Normalize"][: 1 + normalizes])
    reference = SentenceTransformer(str(folder), device="cpu")
    with serving("serve", folder, *FLAGS) as rpc:
        vectors, usage = embed(rpc, TEXTS)
        short, _ = embed(rpc, TEXTS, dimensions=20)
    assert usage.prompt_tokens == sum(len(text.encode()) + 1 for text in TEXTS)
    np.testing.assert_allclose(vectors, reference.encode(TEXTS), atol=1e-4)
    expected = reference.encode(TEXTS, truncate_dim=20, normalize_embeddings=normalizes)
    np.testing.assert_allclose(short, expected, atol=1e-4)


def test_files_as_saved_today_with_a_default_prompt(base, tmp_path):
    folder = embedder(base, tmp_path / "old", "mean")
    prompts = {"prompts": {"query": "Query: "}, "default_prompt_name": "query"}
    reference = SentenceTransformer(str(folder), device="cpu", **prompts)
    reference.save(str(tmp_path / "new"), create_model_card=False)
    with serving("serve", tmp_path / "new", *FLAGS) as rpc:
        np.testing.assert_allclose(embed(rpc, TEXTS)[0], reference.encode(TEXTS), atol=1e-4)


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_the_bits_depend_on_no_layout_chunk_or_cache_hit(base, tmp_path, mode):
    folder = embedder(base, tmp_path / "model", mode)
    with serving("serve", folder, *FLAGS) as rpc:
        expected, _ = embed(rpc, TEXTS)
        again, usage = embed(rpc, TEXTS[::-1])
        assert again[::-1].tobytes() == expected.tobytes()
        assert (usage.cached_tokens > 0) == (mode == "lasttoken")
    with serving("serve", folder, *FLAGS, "--tp", "1,2", "--max-num-batched-tokens", 13) as rpc:
        assert embed(rpc, TEXTS)[0].tobytes() == expected.tobytes()


def test_a_lost_worker_changes_no_bit(base, tmp_path):
    folder = embedder(base, tmp_path / "model", "mean")
    inputs = np.random.default_rng(0).integers(256, size=(3, 1500)).tolist()
    flags = [*FLAGS, "--tp", 2, "--max-num-batched-tokens", 2]
    with serving("serve", folder, *flags) as rpc, ThreadPoolExecutor() as pool:
        expected, _ = embed(rpc, inputs)
        victim = pids(rpc.status())[1]
        # The status lags, and the first pages are taken before any token is computed.
        eventually(lambda: rpc.status()["scheduler"]["pages_in_use"] == 0)
        disturbed = pool.submit(embed, rpc, inputs)
        eventually(lambda: rpc.status()["scheduler"]["pages_in_use"] > 8)
        os.kill(victim, signal.SIGKILL)
        assert disturbed.result()[0].tobytes() == expected.tobytes()
        assert int(rpc.status()["recovery"]["replayed_tokens"]) > 0


def test_bad_requests(base, checkpoint, tmp_path):
    with serving("serve", embedder(base, tmp_path / "model", "lasttoken"), *FLAGS) as rpc:
        assert as_dict(rpc.start("Inference/GetModelInfo", {}))["embedding_dimensions"] == 74
        for why, inputs, fields in [
            ("no input", [], {}),
            ("dimensions must be from 1 to 74", ["a"], {"dimensions": 75}),
            (r"input\[1\]: the prompt is empty", ["a", []], {}),
            (r"input\[0\]: .*context length", [[1] * 4097], {}),
            ("outside the vocabulary", [[259]], {}),
        ]:
            with pytest.raises(grpc.RpcError, match=why):
                embed(rpc, inputs, **fields)
        cut, _ = embed(rpc, ["long ago"], truncate_prompt_tokens=4)
        assert cut.tobytes() == embed(rpc, ["ago"])[0].tobytes()
        with pytest.raises(grpc.RpcError, match="generates no text"):
            rpc.generate(prompt={"text": "a"})
    with (
        serving("serve", checkpoint, *FLAGS) as rpc,
        pytest.raises(grpc.RpcError, match="not an embedding model"),
    ):
        embed(rpc, [[1]])


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}),
        ("sentence_bert_config.json", {"do_lower_case": True}),
        ("config_sentence_transformers.json", {"truncate_dim": 8}),
        ("config.json", {"is_causal": False}),
        ("config.json", {"auto_map": {"AutoModel": "modeling.Bidirectional"}}),
    ],
)
def test_what_is_not_implemented_is_named(base, tmp_path, file, fields):
    path = embedder(base, tmp_path / "model", "mean") / file
    if not path.exists():
        path.write_text("{}")
    edit_json(path, **fields)
    assert next(iter(fields)) in run("serve", tmp_path / "model", "--port", 0, status=1).stderr


def test_so_is_a_further_module(base, tmp_path):
    folder = embedder(base, tmp_path / "model", "mean", ["Pooling", "Dense"])
    assert "Dense" in run("serve", folder, "--port", 0, status=1).stderr
