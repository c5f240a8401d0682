"""Every format on emulated GPUs, with CUDA graphs replayed."""

import pytest

from tests.common.quant.quantized import MODELS, make_quantized
from tests.common.quant.test_formats import CASES
from tests.e2e.logits import GpuSubject, rms

# Each method, each format in memory and each kind of input transform.
USUAL = {
    "w4a16",
    "int8-channel",
    "fp8-tensor",
    "awq",
    "gptq-act-order",
    "hybrid-paroquant",
    "latent-fp8",
    "nvfp4",
    "stacked-mxfp4",
}


@pytest.mark.parametrize(
    "case",
    [
        *sorted(USUAL),
        *(pytest.param(name, marks=pytest.mark.full) for name in CASES if name not in USUAL),
    ],
)
def test_agrees_with_its_tool_on_one_gpu_and_on_four(case, tmp_path):
    model, codec = CASES[case]
    quantized = make_quantized(MODELS[model], codec, tmp_path, tokens=4)
    exact = GpuSubject(quantized.folder, quantized.tokens)
    exact.expected = quantized.expected
    exact.check_accuracy("float32")
    exact.check_same_bits("float32", "--tp 4 --max-num-batched-tokens 1")

    fast = GpuSubject(quantized.folder, quantized.tokens, numerics="fast")
    assert rms(fast.logits("auto", "--tp 2") - exact.expected) < 0.05 * rms(exact.expected)
