"""The scaling benchmark's way to the planner's cost model."""

import json
from dataclasses import astuple

import pytest

from tests.support.processes import run
from tools.bench.scaling_links import Link
from tools.bench.scaling_model import FAST_LINK, SHAPES, Speed, estimate, fit
from tools.bench.shape import QWEN3_0_6B


def test_estimates_are_those_of_plan(tmp_path):
    config = SHAPES["Llama-3.1-8B"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["-q", "int4", "--tp", "3,2", "--speed", "10GB", "--link", "1ms,1Gbit", "--json"]
    plan = json.loads(run("plan", tmp_path, *flags, "--max-model-len", 1024).stdout)
    # For each byte a second, `plan` assumes five multiply-adds.
    ours = estimate(config, Speed(10e9, 50e9), Link("", 2e-3, 125e6, ""), [3, 2])
    theirs = plan["layout"]["chosen"]
    assert ours.pop("stage_widths") == theirs.pop("stage_widths") == [3, 2]
    assert ours == pytest.approx(theirs)


def test_fit_finds_the_speed_behind_an_estimate():
    speed = Speed(17e9, 70e9)
    one = estimate(QWEN3_0_6B, speed, FAST_LINK, [1])
    rates = one["decode_tokens_per_s"], one["prefill_tokens_per_s"]
    found = fit(QWEN3_0_6B, Speed(5e9, 200e9), *rates)
    assert astuple(found) == pytest.approx(astuple(speed), rel=0.01)
