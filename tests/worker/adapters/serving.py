"""What the tests ask of a server with adapters."""

import contextlib

import numpy as np
import torch

from tests.e2e.clients import ENDLESS
from tests.support.processes import Server
from tests.support.rpc import Rpc, as_dict


@contextlib.contextmanager
def serving(model, *flags, server=Server, **adapters):
    modules = [f"{name}={folder}" for name, folder in adapters.items()]
    flags = [*flags, "--max-model-len", 512, *(["--lora-modules", *modules] if modules else [])]
    with server(model, *flags) as running, Rpc(running.ready().grpc_address) as rpc:
        yield rpc


def load(rpc, name, folder):
    rpc.start("Admin/LoadAdapter", {"name": name, "path": str(folder)})


def unload(rpc, name):
    rpc.start("Admin/UnloadAdapter", {"name": name})


def request(model, count):
    sampling = {"temperature": 1, "seed": 1}
    return ENDLESS | {"model": model, "max_tokens": count, "sampling": sampling, "logprobs": 0}


def scored(responses):
    """Each token that was drawn, and its log probability."""
    return [
        (score["token"]["token_id"], score["token"]["logprob"])
        for response in responses
        for score in response["logprobs"]
    ]


def complete(rpc, model="", count=24):
    return scored(rpc.generate(**request(model, count)))


def complete_together(rpc, models, count=24):
    streams = [rpc.start("Inference/Generate", request(model, count)) for model in models]
    return [scored(map(as_dict, stream)) for stream in streams]


@torch.no_grad()
def check_completion(completion, reference):
    """The transformers model `reference` gives those tokens the same probabilities."""
    prompt = ENDLESS["prompt"]["token_ids"]["ids"]
    tokens, logprobs = zip(*completion, strict=True)
    logits = reference(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(tokens)), list(tokens)]
    np.testing.assert_allclose(logprobs, expected, rtol=0, atol=1e-3)
