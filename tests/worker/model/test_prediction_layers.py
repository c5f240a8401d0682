"""What a prediction layer guesses, against transformers' modules."""

import json
import random
import subprocess

import pytest
import torch

from tests.e2e.checkpoints import ODD_SIZES
from tests.e2e.prediction_layers import ONE_LAYER, Predictor
from tests.support.processes import BIN_DIR, PATIENCE_S

# The longest takes several chunks, and is beyond the windows and what the indexers keep.
PROMPTS = [random.Random(n).choices(range(1, ODD_SIZES["vocab_size"]), k=n) for n in (1, 14, 90)]


def proposals(folder, widths):
    job = {"folder": str(folder), "widths": widths, "prompts": PROMPTS, "max_tokens": 14}
    result = subprocess.run(
        [BIN_DIR / "proposal_driver"],
        input=json.dumps(job),
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("family", ONE_LAYER)
def test_each_guess_is_the_likeliest_token_on_every_layout(family, tmp_path):
    predictor = Predictor(family, tmp_path)
    runs = proposals(predictor.folder, [1])
    checked = 0
    for prompt, run in zip(PROMPTS, runs, strict=True):
        states = predictor.states(prompt + run["output"])
        for size, guesses in run["proposals"].items():
            logits = predictor.logits(states, prompt + run["output"][: int(size)], guesses)
            chosen = logits[torch.arange(len(guesses)), guesses]
            assert (logits.max(1).values - chosen).max() < 1e-3, (len(prompt), size)
            checked += len(guesses)
        assert max(map(len, run["proposals"].values())) > 1
    assert checked > 30

    assert proposals(predictor.folder, [3]) == runs
    # A pipeline checks drafts at other times, so only its first guesses need be asked for alike.
    for staged, run in zip(proposals(predictor.folder, [1, 2]), runs, strict=True):
        assert staged["output"] == run["output"]
        assert staged["proposals"]["1"] == run["proposals"]["1"]
