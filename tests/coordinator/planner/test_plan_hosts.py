"""What `plan` chooses for several hosts, and what it says about them."""

import json
import re

import pytest

from tests.support.processes import run
from tests.support.published import BLOCK_FP8, write_published

FAST = ["--link", "5us,400Gbit", "--speed", "3350GB"]
WITHIN = "Ranks of a stage add up their sums in every layer, "
BETWEEN = "Stages pass on activations once a step, "
NETWORK = "over a network (0.005 ms, 400 Gbit/s)"
GPU_LINKS = "over the links between one machine's GPUs"


@pytest.fixture
def deepseek(tmp_path):
    return write_published("deepseek-v3.2", tmp_path, quantization_config=BLOCK_FP8)


def hosts(*sizes):
    names = [f"h{host}" for host, size in enumerate(sizes) for _ in range(size)]
    return ["--hosts", ",".join(names)]


def plan(*arguments):
    """The hosts of each stage's ranks, and the reasons."""
    result = json.loads(run("plan", *arguments, "--json").stdout)
    assert result["fits"]
    stages = [[] for _ in result["layout"]["chosen"]["stage_widths"]]
    for rank in result["ranks"]:
        stages[rank["stage"]].append(rank["host"])
    return stages, result["layout"]["reasons"]


@pytest.mark.parametrize("sizes", [(8, 8, 8), (8, 8), (8, 6, 8)])
def test_the_gpus_of_each_host_form_a_stage(deepseek, sizes):
    stages, reasons = plan(deepseek, *hosts(*sizes), "--gpu-memory", "80GiB", *FAST)
    assert stages == [size * [f"h{host}"] for host, size in enumerate(sizes)]
    assert f"{WITHIN}{GPU_LINKS}." in reasons
    assert f"{BETWEEN}{NETWORK}." in reasons


def test_a_stage_spans_hosts_if_the_model_needs_that(tmp_path):
    model = write_published("mixtral-8x22b", tmp_path, num_hidden_layers=2)
    stages, reasons = plan(model, *hosts(2, 2, 2, 2), "--gpu-memory", "4GiB", *FAST)
    assert all(len(set(stage)) > 1 for stage in stages)
    assert f"{WITHIN}{NETWORK} between hosts, and otherwise {GPU_LINKS}." in reasons


@pytest.mark.parametrize("link", [FAST, []])
def test_a_stage_of_cpus_lies_in_one_host_or_has_whole_hosts(deepseek, link):
    stages, _ = plan(deepseek, *hosts(8, 8, 8), "--memory", "70GiB", *link)
    for stage in stages:
        assert len(set(stage)) == 1 or len(stage) == 8 * len(set(stage))


def test_stages_that_were_asked_for_are_described_as_they_are(deepseek):
    flags = [*hosts(8, 8, 8), "--gpu-memory", "80GiB", *FAST, "--tp", "5,5,5,5,4"]
    text = run("plan", deepseek, *flags).stdout
    assert f"{WITHIN}{NETWORK} between hosts, and otherwise {GPU_LINKS}." in text
    heading, *rows = text.splitlines()[:25]
    assert re.search(r"memory +host$", heading)
    assert [row.split()[-1] for row in rows] == hosts(8, 8, 8)[1].split(",")
