"""The forms of a request for embeddings, and of its reply."""

import base64
import json
import shutil

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse
from safetensors.numpy import load_file, save_file

from tests.support.http_client import web_client
from tests.support.pooling import add_pooling
from tests.support.processes import Server

EMBEDDINGS = "/v1/embeddings"
TABLE = np.random.default_rng(0).normal(size=(266, 32)).astype(np.float32)


@pytest.fixture(scope="module")
def embedder(scripted_model, tmp_path_factory):
    """Its one layer adds nothing, so a text's vector points as its last token's row does."""
    folder = shutil.copytree(scripted_model, tmp_path_factory.mktemp("embedder") / "model")
    weights = load_file(folder / "model.safetensors") | {"model.embed_tokens.weight": TABLE}
    save_file(weights, folder / "model.safetensors")
    add_pooling(folder, "lasttoken")
    flags = ["--served-model-name", "embedder", "--dtype", "float32", "--threads", 1]
    with Server(folder, *flags) as server, web_client(server.ready()) as web:
        server.await_log(r"curl \S+/v1/embeddings.*input")
        yield web


def embed(web, **request):
    response = web.post(EMBEDDINGS, json=request)
    assert response.status_code == 200, response.text
    return response.json()


def vectors(web, **request):
    return [entry["embedding"] for entry in embed(web, **request)["data"]]


@pytest.mark.parametrize("dimensions", [None, 5])
def test_vectors_in_the_order_of_the_inputs(embedder, dimensions):
    reply = embed(embedder, input=[[1, 2, 9], [4], [5, 3]], dimensions=dimensions)
    parsed = CreateEmbeddingResponse.model_validate(reply)
    assert (parsed.model, parsed.usage.prompt_tokens, parsed.usage.total_tokens) == (
        "embedder",
        6,
        6,
    )
    assert [entry.index for entry in parsed.data] == [0, 1, 2]
    rows = TABLE[[9, 4, 3], :dimensions]
    expected = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    np.testing.assert_allclose([entry.embedding for entry in parsed.data], expected, atol=1e-5)


def test_every_form_has_the_same_bits(embedder):
    ids = embedder.post("/tokenize", json={"prompt": "ab"}).json()["tokens"]
    [expected] = vectors(embedder, input="ab", encoding_format="float")
    for given in [["ab"], ids, [ids]]:
        assert vectors(embedder, input=given) == [expected]
    [text] = vectors(embedder, input="ab", encoding_format="base64")
    assert np.frombuffer(base64.b64decode(text), "<f4").tolist() == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": None}, "input must be a string or a list"),
        ({"input": []}, "empty"),
        ({"input": ["a", 1]}, "input[1] must be"),
        ({"input": ["a"] * 2049}, "the limit is 2048"),
        ({"input": [9999]}, "outside the vocabulary"),
        ({"dimensions": 0}, "dimensions must be"),
        ({"dimensions": 33}, "dimensions"),
        ({"encoding_format": "bytes"}, "encoding_format must be float or base64"),
        ({"embed_dtype": "float16"}, 'embed_dtype is "float16", which is not supported'),
        ({"normalize": False}, "normalize is false, which is not supported"),
        ({"messages": [{"role": "user", "content": "a"}]}, "messages is a list, which is not"),
    ],
)
def test_bad_requests(embedder, fields, words):
    response = embedder.post(EMBEDDINGS, content=json.dumps({"input": "a"} | fields))
    assert response.status_code == 400, response.text
    assert words in response.json()["error"]["message"]


def test_a_model_either_embeds_or_generates(embedder, web):
    for response in [
        web.post(EMBEDDINGS, json={"input": "a"}),
        embedder.post("/v1/completions", json={"prompt": "a"}),
    ]:
        assert (response.status_code, "embedding model" in response.text) == (400, True)
    assert embedder.post(EMBEDDINGS, json={"input": "a", "model": "other"}).status_code == 404
