"""The parts of the GPU check that the emulated bundle does not reach, or cannot judge."""

import json
import os
import re
import tarfile

import numpy as np
import pytest
import torch
import transformers

from tests.support.processes import run
from tools.gpu_check import baselines, logits, report, speed, trained
from tools.gpu_check.bundle import Bundle
from tools.gpu_check.cases import CASES
from tools.gpu_check.checks import Check, Failure, Result, Runner, Verdict
from tools.gpu_check.rebuild import for_this_gpu
from tools.gpu_check.references import TEXT
from tools.gpu_check.shapes import TIMED, TINY, TINY_EXPERTS


def test_every_family_and_method_that_the_program_knows_has_a_case(tmp_path):
    def known(config, before):
        (tmp_path / "config.json").write_text(json.dumps(config))
        error = run("plan", tmp_path, status=1).stderr
        return set(re.split(r", | and | or ", re.search(rf"{before} ([\w, -]+)", error)[1]))

    families = {case.recipe.model_type.removesuffix("_text") for case in CASES.values()}
    families |= {
        case.recipe.fields()["model_type"].removesuffix("_text") for case in CASES.values()
    }
    families |= {"bailing_moe" for case in CASES.values() if case.as_bailing}
    assert families == known({"model_type": "none"}, "supported architectures are")
    formats = [case.stored_as for case in CASES.values() if case.stored_as]
    unknown = TIMED["llama-3.1-8b"] | {"quantization_config": {"quant_method": "none"}}
    assert {format.config["quant_method"] for format in formats} == known(
        unknown, "supported methods are"
    )


def test_comparisons_fail_when_they_should():
    expected = np.random.default_rng(0).normal(size=(5, 100)).astype(np.float32)

    def scaled(*factors):
        return expected * np.float32(factors)[:, None]

    assert logits.worst_error(scaled(1, 1.1, 1, 1, 1), expected) == pytest.approx(0.1, abs=1e-6)
    assert logits.typical_error(scaled(1, 1.1, 1.1, 1, 1), expected) == 0
    assert logits.typical_error(scaled(1, 1.1, 1.1, 1.1, 1), expected) > 0.099
    logits.require_same_bits("nothing", expected[:3], expected)
    with pytest.raises(Failure, match="from token 2 on"):
        logits.require_same_bits("this", scaled(1, 1, 1 + 2**-23, 1, 1), expected)


@pytest.mark.parametrize("name", TIMED)
@torch.no_grad()
def test_the_pytorch_baseline_computes_what_transformers_does(name):
    config = TIMED[name] | TINY | {"num_hidden_layers": 2, "num_attention_heads": 4}
    config |= {"num_key_value_heads": 2}
    config |= TINY_EXPERTS | {"norm_topk_prob": True} if "num_experts" in config else {}
    torch.manual_seed(0)
    decoder = baselines.Decoder(config)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    model.model.embed_tokens.weight.copy_(decoder.embedding)
    model.lm_head.weight.copy_(decoder.head)
    for theirs, ours in zip(model.model.layers, decoder.layers, strict=True):
        attention, mlp = theirs.self_attn, theirs.mlp
        parts = {
            "qkv": [
                linear.weight for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
            ],
            "output": [attention.o_proj.weight],
        }
        if decoder.experts:
            parts["router"] = [mlp.gate.weight]
            parts |= {"gate_up": [mlp.experts.gate_up_proj], "down": [mlp.experts.down_proj]}
        else:
            parts["gate_up"] = [mlp.gate_proj.weight, mlp.up_proj.weight]
            parts["down"] = [mlp.down_proj.weight]
        for key, weights in parts.items():
            for weight, values in zip(
                weights, ours[key].split(list(map(len, weights))), strict=True
            ):
                weight.copy_(values)

    tokens = torch.randint(config["vocab_size"], (3, 5))
    cache = decoder.make_cache(3, 5)
    actual = [decoder.step(tokens[:, at], cache[..., : at + 1, :]) for at in range(5)]
    torch.testing.assert_close(torch.stack(actual, 1), model(tokens).logits, atol=1e-3, rtol=0)


def test_a_step_reads_the_published_number_of_weights():
    # Their makers give 8.03 and 30.5 billion, of which the second activates 3.3.
    def billions(name, batch):
        layers, head = speed.weight_counts(TIMED[name], batch)
        return (layers + 2 * head) / 1e9

    assert billions("llama-3.1-8b", 1) == pytest.approx(8.03, abs=0.01)
    assert billions("qwen3-30b-a3b", 1) == pytest.approx(3.3, abs=0.05)
    assert billions("qwen3-30b-a3b", 1000) == pytest.approx(30.5, abs=0.05)


def test_the_cut_model_keeps_what_fits_and_its_tokenizer_loses_no_text(real_model, tmp_path):
    assert trained.write_trained(tmp_path / "cut", 23_000_000, 30) == 3
    cut, whole = map(transformers.AutoTokenizer.from_pretrained, [tmp_path / "cut", real_model])
    ids = cut(TEXT).input_ids
    assert max(ids) < trained.VOCABULARY
    assert whole.decode(ids) == TEXT


@pytest.mark.parametrize(
    ("capabilities", "kept"),
    [([90], [1]), ([89], [0]), ([86, 90], [0, 1]), ([100], [0, 1, 2]), ([], [0, 1, 2])],
)
def test_a_rebuild_makes_only_code_that_the_gpus_run(capabilities, kept):
    codes = [(80, "sm"), (90, "sm"), (90, "compute")]
    targets = [f"-gencode=arch=compute_{number},code={kind}_{number}" for number, kind in codes]
    expected = [*(targets[index] for index in kept), "-O2"]
    assert for_this_gpu([*targets, "-O2"], capabilities) == expected


def test_many_failures_and_long_logs_stay_within_their_bounds(tmp_path):
    (tmp_path / "logs").mkdir()
    noise = np.random.default_rng(0).bytes(17 << 20)
    (tmp_path / "logs" / "long.log").write_bytes(b"first" + noise + b"last")
    (tmp_path / "logs" / "short.log").write_text("whole")
    record = report.Report(tmp_path, tmp_path / "logs", "heading")
    for number in range(100):
        record.record(Result("models", f"case {number}", Verdict.FAILED, f"why {number} " * 99))
    record.archive_logs()

    assert len(record.summary()) < 12000
    assert "FAILED models: case 99: why 99" in record.summary()
    assert (tmp_path / "logs.tar.gz").stat().st_size < 16 << 20
    with tarfile.open(tmp_path / "logs.tar.gz") as logs:
        long, short = (logs.extractfile(log).read() for log in logs)
    assert (long[:5], long[-4:], short) == (b"first", b"last", b"whole")


def test_ranks_run_alone_and_after_one_hang_no_others_are_tried(tmp_path):
    (tmp_path / "manifest.json").write_text('{"emulated": false}')
    runner = Runner(Bundle(tmp_path, tmp_path, []), tmp_path, 100, lambda _: None)

    def sleep(seconds, limit=60, **kind):
        return Check("sleep", lambda job: job.run(["sleep", seconds], os.environ), limit, **kind)

    before, hung, after, other = runner.run(
        "stage",
        [sleep(0.3), sleep(99, 0.3, several_ranks=True), sleep(0), sleep(0, several_ranks=True)],
    )
    assert before.began + before.seconds <= hung.began
    assert hung.began + hung.seconds <= after.began
    assert [before.verdict, hung.verdict, after.verdict] == ["passed", "FAILED", "passed"]
    assert (other.verdict, other.reason) == ("FAILED", "not tried, since ranks have hung")
