"""Plans for a tiny model, and running them on the calls of a ScriptedCoordinator."""

import json

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
}
DUMMY = {"config_json": json.dumps(CONFIG), "dummy_weights": True}
# Of each block: the embedding, attention and MLP twice over, and the head.
UNITS = [256, 2, 256, 2, 256, 256]
CHUNK = {"tokens": [5, 6, 7], "setup": {}, "pages": [{"pages": [0]}], "logits": True}
STEP = {"id": 1, "chunks": [CHUNK]}


def span(begin, end):
    return {"begin": begin, "end": end}


def plan(rank, stages, shards, **fields):
    """`shards` maps a block to the units that the rank owns."""
    return {
        "model": DUMMY,
        "numerics": {"exact": True},
        "capacity": {"step_tokens": 8, "slots": 2, "groups": [{"pages": 4}], "context_tokens": 32},
        "stages": [span(*ranks) for ranks in stages],
        "rank": rank,
        "stage": next(i for i, ranks in enumerate(stages) if rank in range(*ranks)),
        "shards": [{"block": block, "owned": span(*owned)} for block, owned in shards.items()],
        "threads": 1,
        "id": 77,
    } | fields


def whole(blocks):
    return {block: (0, UNITS[block]) for block in blocks}


def alone(**fields):
    return [plan(0, [(0, 1)], whole(range(6)), **fields)]


def two_stages():
    stages = [(0, 1), (1, 2)]
    return [plan(0, stages, whole(range(3))), plan(1, stages, whole(range(3, 6)))]


def two_ranks():
    return [
        plan(rank, [(0, 2)], {b: (rank * n // 2, (rank + 1) * n // 2) for b, n in enumerate(UNITS)})
        for rank in range(2)
    ]


def load(calls, epoch, plans):
    """Returns the bytes of weights that each worker has loaded in all its life."""
    for call, shard_plan in zip(calls, plans, strict=True):
        call.send(epoch=epoch, plan=shard_plan)
    addresses = [call.expect("prepared").address for call in calls]
    for call in calls:
        call.send(epoch=epoch, peers={"addresses": addresses})
    for call in calls:
        call.expect("loaded")
    counts = [len(call.heartbeats) for call in calls]
    return [
        call.heartbeat(since=count).heartbeat.weight_bytes_loaded
        for call, count in zip(calls, counts, strict=True)
    ]


def logits(calls, epoch):
    """The bytes of the logits that the last rank has."""
    for call in calls:
        call.send(epoch=epoch, step=STEP)
    values = calls[-1].expect("result").chunks[0].logits[0].values
    assert not calls[-1].expect("result").more
    assert any(values)
    return values
