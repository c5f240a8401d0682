"""A trained model, quantized, saved and run by compressed-tensors from end to end."""

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams

from tests.common.quant.quantizers import extremes
from tests.e2e.logits import Subject, load_reference
from tests.support.processes import ROOT
from tests.support.published import w4a16

GROUP = 64


def perplexity(logits, tokens):
    return torch.nn.functional.cross_entropy(
        torch.tensor(logits[:-1]), torch.tensor(tokens[1:])
    ).exp()


@torch.no_grad()
def save_quantized(source, folder):
    model = load_reference(source)
    apply_quantization_config(model, QuantizationConfig(**w4a16(GROUP)))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            scale, _ = calculate_qparams(*extremes(module.weight, 1, GROUP), scheme.weights)
            module.weight_scale.copy_(scale)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def test_keeps_the_perplexity_that_the_library_gets(real_model, tmp_path):
    prose = " ".join((ROOT / "LICENSE").read_text().split())
    # Rounded activations move each token's loss by about 0.07, so the mean of this many has a
    # standard error of 0.2%.
    tokens = transformers.AutoTokenizer.from_pretrained(real_model)(prose).input_ids[:1536]
    save_quantized(real_model, tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size < 200e6

    subject = Subject(tmp_path, tokens)
    expected = perplexity(subject.expected, tokens)
    actual = perplexity(subject.logits("auto", "--tp 2"), tokens)
    assert abs(actual / expected - 1) < 0.01
    start = subject.logits("float32", "--tp 3", count=32)
    assert abs(start - subject.expected[:32]).max() < 1e-3 * abs(start).max()
