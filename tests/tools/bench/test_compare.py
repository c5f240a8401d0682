"""The parts of the comparison with the peers that need no peer, and no quiet machine."""

import json
import subprocess
from dataclasses import asdict
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest

from tests.support.processes import ROOT
from tools.bench.compare import accuracy, ranks, report
from tools.bench.compare.gguf_files import write_random
from tools.bench.compare.peers import parse_batched_bench
from tools.bench.compare.programs import RunError
from tools.bench.compare.ratios import Spread, fastest, ratio
from tools.bench.compare.results import OURS, Case, Results
from tools.bench.compare.session import MACHINE_LIMITS, Session, alternate
from tools.bench.compare.speed import RACES
from tools.bench.compare.trials import find_best
from tools.bench.compare.work import GPT_OSS_20B, SHAPES, Work, cut, limit

LLAMA, IK = "llama.cpp", "ik_llama.cpp"
MACHINE = {
    "instructions": "AVX2",
    "read_bytes_per_s": 30e9,
    "f32_ops_per_s": 200e9,
    "int8_ops_per_s": 400e9,
    "int4_ops_per_s": 800e9,
}


def case_of(figures, rates, **facts):
    """Each contestant has the same rate for all `figures`."""
    rounds = [
        {name: dict.fromkeys(figures, rate) for name, rate in zip(rates, each, strict=True)}
        for each in zip(*rates.values(), strict=True)
    ]
    return Case({"build": "one", "peers": {}, "contestants": list(rates), **facts}, rounds)


def test_ratios_are_taken_within_rounds_against_the_higher_median():
    case = case_of(["decode"], {OURS: [20, 90, 30], LLAMA: [10, 30, 30], IK: [99, 20, 20]})
    assert fastest(case, [IK, LLAMA, "absent"], "decode") == LLAMA
    assert fastest(case, ["absent"], "decode") is None
    assert ratio(case, OURS, LLAMA, "decode") == Spread(2, 1, 3)  # The medians' ratio is 1.


def test_rounds_rotate_and_resume(tmp_path):
    file, order = tmp_path / "results.json", []

    def go_on():
        def run(name):
            order.append(name)
            if len(order) == 5:
                raise KeyboardInterrupt
            return {"decode": len(order)}

        results = Results.load(file)
        case = results.cases.setdefault("decode/int4", Case({}))
        contestants = {name: lambda name=name: run(name) for name in "abc"}
        alternate(case, contestants, 3, lambda: results.save(file))

    with pytest.raises(KeyboardInterrupt):
        go_on()
    go_on()
    assert "".join(order) == "abc" + "bc" + "bca" + "cab"
    assert Results.load(file).cases["decode/int4"].values("b", "decode") == [2, 6, 11]


def test_rounds_of_other_work_or_another_build_are_not_mixed_in(tmp_path, monkeypatch):
    monkeypatch.setattr("tools.bench.compare.session.output_of", lambda *_: json.dumps(MACHINE))

    def measure(rate, rounds, tokens=8, build="one", again=False):
        session = Session(tmp_path, tmp_path / "r.json", [], [0], [], 1, 1, False, again)
        session.build = build
        session.measure("case", {"tokens": tokens}, {OURS: lambda: {"decode": rate}}, rounds)
        return session.results.cases["case"].values(OURS, "decode")

    assert measure(1, rounds=1) == [1]
    assert measure(2, rounds=2) == [1, 2]
    assert measure(3, rounds=2, again=True) == [3, 3]
    assert measure(4, rounds=2, tokens=9) == [4, 4]
    assert measure(5, rounds=2, tokens=9, build="two") == [5, 5]


def test_trial_finds_each_figures_settings_and_reports_failures(capsys):
    def run(flags):
        if "-bad" in flags:
            raise RunError("unknown argument")
        return {"prefill": 9 if "-a" in flags else 5, "decode": 5 if "-a" in flags else 9}

    knobs = [("-bad", ""), ("-a", "-b"), ("", "-same")]
    trial = find_best("commit", knobs, ["prefill", "decode"], run)
    assert trial.best == {"prefill": ["-a"], "decode": ["-b"]}
    assert trial.tried["-bad -a"] == "unknown argument"
    assert "SKIPPING the settings -bad -a" in capsys.readouterr().err
    assert find_best("commit", [("-bad",)], ["decode"], run).best == {}


def test_the_peers_table_is_read():
    table = (
        "|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |  T s |\n"
        "|     4 |     16 |    8 |    160 |    0.250 |   128.00 |    1.600 |    80.00 | 1.85 |\n"
    )
    work = Work("tiny", "int4", 4, 16, streams=8)
    assert parse_batched_bench(table, work) == {"prefill": 128, "decode": 80}
    with pytest.raises(RunError, match="no row"):
        parse_batched_bench(table, Work("tiny", "int4", 4, 16))


def test_limits_follow_from_the_published_sizes():
    # Qwen3-0.6B has 596 M weights, 440 M of them in its layers, and 112 KiB of KV cache a token.
    rate, binding = limit(Work("qwen3-0.6b", "int4", 4096, 0), "decode", MACHINE)
    assert binding == "bandwidth"
    assert rate == pytest.approx(30e9 / (596e6 * 4.5 / 8 + 4096 * 112 * 1024), rel=1e-3)
    rate, binding = limit(Work("qwen3-0.6b", "BF16", 512, 0), "prefill", MACHINE)
    assert binding == "arithmetic"
    assert rate == pytest.approx(200e9 / 0.94e9, rel=1e-2)


def test_limits_count_gpt_oss_by_its_formats_and_windows(monkeypatch):
    # A token of gpt-oss-20b meets 3.61 B weights, 2.39 B of them in experts. Half of the 24 layers
    # read only 128 tokens of their KV cache, at 2 KiB a token.
    monkeypatch.setitem(SHAPES, "whole", GPT_OSS_20B)
    rate, _ = limit(Work("whole", "BF16", 8192, 0), "decode", MACHINE)
    read = 2.39e9 * 4.25 / 8 + 1.22e9 * 2 + 12 * (8192 + 128) * 2048
    assert rate == pytest.approx(30e9 / read, rel=2e-3)


@pytest.mark.parametrize("width", ["int4", "int8", "BF16"])
def test_random_models_are_pure_and_keep_activations_at_unit_size(tmp_path, width):
    write_random(tmp_path / "model.gguf", SHAPES["tiny"], width)
    matrices = [t for t in gguf.GGUFReader(tmp_path / "model.gguf").tensors if len(t.shape) == 2]
    assert len(matrices) == 9
    assert len({tensor.tensor_type for tensor in matrices}) == 1
    for tensor in matrices[1:]:
        values = gguf.dequantize(tensor.data, tensor.tensor_type) * 256**0.5
        assert abs(values.mean()) < 0.03
        assert 0.7 < values.std() < 1.42


def test_random_gpt_oss_has_mxfp4_experts_and_the_peers_tensors(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 160, "vocab_size": 128}
    write_random(tmp_path / "model.gguf", cut(GPT_OSS_20B, 2) | sizes, "BF16")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    known = {gguf.TENSOR_NAMES[each] for each in gguf.MODEL_TENSORS[gguf.MODEL_ARCH.GPT_OSS]}
    assert {name.rpartition(".")[0].replace(".1.", ".0.") for name in tensors} <= {
        name.format(bid=0) for name in known
    }
    assert tensors["blk.1.ffn_up_exps.bias"].data.shape == (32, 160)
    assert tensors["blk.1.attn_q.weight"].tensor_type.name == "BF16"
    for part, columns in [("gate", 96), ("up", 96), ("down", 160)]:
        tensor = tensors[f"blk.1.ffn_{part}_exps.weight"]
        assert tensor.tensor_type.name == "MXFP4"
        values = gguf.dequantize(tensor.data, tensor.tensor_type) * columns**0.5
        assert abs(values.mean()) < 0.01
        assert values.std() == pytest.approx(1, rel=0.02)


def test_divergence_from_the_encoded_reference():
    ours, theirs = np.random.default_rng(0).standard_normal((2, 5, 100), np.float32)
    p, q = (np.exp(each) / np.exp(each).sum(axis=1, keepdims=True) for each in (theirs, ours))
    expected = (p * np.log(p / q)).sum(axis=1).mean()
    assert accuracy.divergence(accuracy.encode(theirs), ours) == pytest.approx(expected, rel=1e-3)
    assert abs(accuracy.divergence(accuracy.encode(theirs), theirs + 3)) < 1e-4


@pytest.fixture
def results():
    both = ["prefill", "decode"]
    peers = {IK: {"commit": "abc1234", "flags": {"decode": ["-fa", "on"]}}}
    work = asdict(Work("qwen3-0.6b", "int4", 16, 64))
    layouts = {name: [50] for name in ranks.LAYOUTS} | {ranks.ONE_RANK: [60], ranks.RPC: [10]}
    cases = {
        "decode/int4": case_of(["decode"], {OURS: [60, 75], IK: [40, 30]}, work=work, peers=peers),
        "streams/int4": case_of(["decode"], {OURS: [60], IK: [40]}, work=work, peers=peers),
        "context/int4": case_of(both, {OURS: [30]}, work=work | {"prompt": 4096}),
        "8b/int4": Case({}),
        "gpt-oss/BF16": case_of(both, {OURS: [20]}, work=asdict(RACES["gpt-oss"].work)),
        "ranks": case_of(both, layouts, work=work),
        "numerics": case_of(both, {"exact": [100], "fast": [104]}),
        "control": case_of(["share", "cpu"], {OURS: [0.01]}),
        "start/Model": case_of(["seconds"], {"int4": [1.6], "BF16": [1.4]}, bytes=10**9),
        "accuracy": case_of(
            ["F32", "int4"], {OURS: [0.2], LLAMA: [0.25]}, passages=2, length=512, text="a book"
        ),
    }
    del cases["accuracy"].rounds[0][OURS]["F32"]
    machine = {"date": "2026-01-01", "cpu": "Some CPU", "cores": 2, "kernels": "avx2"}
    return Results(machine, {"ranks": MACHINE}, {}, cases)


def test_report_has_each_figure(results):
    text = report.render(results)
    for expected in [
        "ik_llama.cpp abc1234",
        "64 after 16 | int4 | not run | 35.0 | 67.5 | 2.00 (1.50 to 2.50) | 2 |",
        "| 1.50 (1.50 to 1.50) | 1 |",
        "| Prefill 4,096 | int4 | not run | not run | 30.0 |  | 1 |",
        "| Prefill 256 | MXFP4 and BF16 | not run | not run | 20.0 |",
        "| bandwidth | 88.0 | 40% | 77% |",
        "| 50.0 | 0.83 (0.83 to 0.83) |",
        "decode 5.00 (5.00 to 5.00) times",
        "prefill | 4.0% (4.0% to 4.0%) |",
        "decode | 4.0% (4.0% to 4.0%) |",
        "| 1.0% (1.0% to 1.0%) |",
        "| int4 | 1.60 (1.60 to 1.60) |",
        "| int4, Q4_0 | 0.25000 | 0.20000 | 0.800 |",
    ]:
        assert expected in text
    assert "Llama-3.1-8B" not in text
    assert "bandwidth" not in report.render(results, details=False)
    assert "different builds" not in text
    results.cases["control"].facts["build"] = "two"
    assert "2 different builds" in " ".join(report.render(results).split())


def test_chart_has_a_bar_for_each_ratio(results):
    *_, first, second = ElementTree.fromstring(report.draw_chart(results)).findall("{*}rect")
    assert float(first.get("width")) / float(second.get("width")) == pytest.approx(4 / 3, rel=1e-3)


def test_only_the_text_between_the_markers_is_replaced():
    page = (ROOT / "docs/performance.md").read_text()
    written = report.replace_between_markers(page, "first \\1\n")
    assert f"{report.BEGIN}\n\nfirst \\1\n\n{report.END}" in written
    assert written.startswith(page[: page.index(report.BEGIN)])
    assert written.endswith(page[page.index(report.END) :])
    assert report.replace_between_markers(written, "") == report.replace_between_markers(page, "")
    for broken in ["", report.BEGIN, report.END + report.BEGIN, page + page]:
        with pytest.raises(ValueError, match="must have"):
            report.replace_between_markers(broken, "")


def test_machine_limits_reports_every_limit():
    found = json.loads(subprocess.check_output([MACHINE_LIMITS, "1"]))
    assert found.keys() == MACHINE.keys()
    assert all(found[key] > 0 for key in report.LIMITS)
    assert subprocess.run([MACHINE_LIMITS, "0"], capture_output=True).returncode == 2
