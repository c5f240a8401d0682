"""Measures what constraints cost, through HTTP on the Qwen3-0.6B shape with int4 weights.

Each stream has a schema of its own. Run it on an idle machine, with the tokenizer.json of a
model of at most 151,936 tokens:

    python -m tools.bench.constraints --work-dir FOLDER --tokenizer FILE
"""

import argparse
import asyncio
import itertools
import json
import random
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tools.bench.serving import (
    DECODE,
    FLAGS,
    PROMPT,
    STREAMS,
    print_medians,
    rate_of,
    serving,
    time_stream,
)
from tools.bench.shape import write_config

NUMBERS = itertools.count()


def new_schema() -> dict[str, Any]:
    """Of ordinary size, and unlike any before it. No answer ends within the tokens measured."""
    number = next(NUMBERS)
    text = {"type": "string"}
    line = {
        f"product_{number}": text,
        "quantity": {"type": "integer", "minimum": 1, "maximum": 1000 + number},
        "price": {"type": "number"},
        "status": {"enum": ["open", "shipped", "returned"]},
        "note": {"anyOf": [text | {"maxLength": 200}, {"type": "null"}]},
        "due": text | {"format": "date"},
    }
    order = {
        f"customer_{number}": text,
        "urgent": {"type": "boolean"},
        "code": text | {"pattern": r"^[A-Z]{2}-\d{4}$"},
        "tags": {"type": "array", "items": text, "maxItems": 3},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/Line"}, "minItems": DECODE},
    }
    definitions = {"Line": {"type": "object", "properties": line, "required": list(line)}}
    return {"type": "object", "properties": order, "required": list(order), "$defs": definitions}


async def arrival_times(port: int, tokens: int, fields: dict[str, Any]) -> list[float]:
    return await time_stream(
        port, tokens, {"prompt": random.choices(range(1000), k=PROMPT)} | fields
    )


async def decode_rate(port: int, requests: list[dict[str, Any]]) -> float:
    return rate_of(
        await asyncio.gather(*(arrival_times(port, DECODE + 1, each) for each in requests))
    )


def first_token_ms(port: int, fields: dict[str, Any]) -> float:
    start = time.perf_counter()
    return (asyncio.run(arrival_times(port, 1, fields))[0] - start) * 1e3


def constrained(bias: dict[int, float]) -> dict[str, Any]:
    return {"structured_outputs": {"json": new_schema()}, "logit_bias": bias}


def measure(port: int, bias: dict[int, float]) -> dict[str, float]:
    free = {"ignore_eos": True}
    waits = [first_token_ms(port, constrained(bias)) - first_token_ms(port, free) for _ in range(5)]
    plain = asyncio.run(decode_rate(port, [free] * STREAMS))
    masked = asyncio.run(decode_rate(port, [constrained(bias) for _ in range(STREAMS)]))
    return {
        "16 free streams, tokens/s": plain,
        "16 constrained streams, tokens/s": masked,
        "constrained / free": masked / plain,
        "a new schema adds to the first token, ms": statistics.median(waits),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--tokenizer", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    random.seed(0)
    model = write_config(args.work_dir)
    shutil.copy(args.tokenizer, model / "tokenizer.json")
    tokenizer = Tokenizer.from_file(str(args.tokenizer))
    end = {"eos_token_id": min(tokenizer.get_added_tokens_decoder())}
    (model / "generation_config.json").write_text(json.dumps(end))
    # Random weights would stay in the first string. With this, one has about ten tokens.
    bias = {tokenizer.get_vocab()['"']: 10.0}
    with serving(model, *FLAGS) as port:
        first_token_ms(port, {})
        start = first_token_ms(port, constrained(bias)) - first_token_ms(port, {})
        print(f"The server's first constraint adds {start:.0f} ms.\n")
        print_medians([measure(port, bias) for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
