"""Codecs, as in quantizers.py, for the publishers' packings of 4- and 8-bit floats."""

import re
import types

import torch
from transformers.integrations.fbgemm_fp8 import FbgemmFp8Linear
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.common.quant.quantizers import FLOATS, CompressedTensors, Fp8, fp8, mxfp4, prefixed
from tests.common.quant.references import reference

# As configs spell FLOATS for the models of these tests.
FLOAT_GLOBS = ["lm_head", "*.mlp.gate", "*.shared_expert_gate"]


def to_mxfp4(weight):
    """Pairs of codes and exponents, both as bytes, for weights [..., out, in]."""
    stored, _ = CompressedTensors(mxfp4())("m", weight.flatten(0, -2))
    rows = weight.shape[:-1]
    return (stored[f"m.weight_{part}"].unflatten(0, rows) for part in ["packed", "scale"])


def read_back(codes, scales):
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def pack_blocks(name, weight):
    """gpt-oss's tensors for a stack [experts, out, in], and the weights that they stand for."""
    pairs, scales = to_mxfp4(weight)
    blocks = pairs.unflatten(-1, (-1, 16))
    restored = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, restored


class MxFp4Blocks:
    """As gpt-oss is published. With `transposed`, the floats are [experts, in, out], as its are."""

    def __init__(self, transposed=False):
        self.transposed = transposed
        floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
        self.config = {"quant_method": "mxfp4", "modules_to_not_convert": floats}

    def __call__(self, _module, _weight):
        return None

    def stack(self, name, weight):
        stored, restored = pack_blocks(name, weight.mT if self.transposed else weight)
        return stored, restored.mT if self.transposed else restored


class TransformersFp8:
    """Sizes must be whole blocks. With `halves`, gate and up are quantized apart."""

    def __init__(self, block=None, *, halves=False, **config):
        self.halves = halves
        self.config = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": "float"}
        self.config |= {"activation_scheme": "dynamic" if block else "static"} | config

    def __call__(self, module, weight):
        return None if re.match(FLOATS, module) else self.stack(f"{module}.weight", weight)

    def stack(self, name, weight):
        options = types.SimpleNamespace(quantization_config=types.SimpleNamespace(**self.config))
        parts = weight.chunk(2 if self.halves and "gate_up" in name else 1, -2)
        results = [Fp8Quantize(options)._quantize_one(name, part) for part in parts]
        stored = {key: torch.cat([result[key] for result in results], -2) for key in results[0]}
        key = f"{name}_scale_inv"
        restored = read_back(stored[name], stored[key])
        if self.config["quant_method"] == "mxfp8":
            stored[key] = stored[key].view(torch.uint8)
        if self.config["activation_scheme"] == "static":
            start = name.removesuffix("weight") if weight.dim() == 2 else f"{name}_"
            stored[f"{start}activation_scale"] = torch.ones(weight.shape[:-2])
        return stored, restored


class DeepSeekV4:
    def __init__(self, block):
        self.rest = TransformersFp8(block, scale_fmt="ue8m0", expert_dtype="fp4")
        self.config = self.rest.config

    def __call__(self, module, weight):
        if re.match(FLOATS, module):
            return None
        if ".experts." in module:
            pairs, exponents = to_mxfp4(weight)
            codes, scales = pairs.view(torch.int8), exponents.view(torch.float8_e8m0fnu)
        else:
            codes, scales = self.rest(module, weight)[0].values()
        return prefixed(module, {"weight": codes, "scale": scales}), read_back(codes, scales)


class FbgemmFp8:
    def __init__(self):
        self.inner = CompressedTensors(fp8(strategy="channel"), scales=torch.float32)
        self.config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}

    def __call__(self, module, weight):
        if not (result := self.inner(module, weight)):
            return None
        layer = FbgemmFp8Linear(*weight.shape[::-1], bias=False)
        layer.load_state_dict({key: result[0][f"{module}.{key}"] for key in layer.state_dict()})
        return prefixed(module, layer.state_dict()), result[1]


class Quark:
    """MXFP4, and FP8 by row in attention. transformers reads the codes back, not Quark."""

    def __init__(self):
        self.attention = FbgemmFp8()
        groups = {"qscheme": "per_group", "group_size": 32, "ch_axis": -1, "scale_format": "e8m0"}
        rows = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0}
        self.config = {
            "quant_method": "quark",
            "algo_config": None,
            "global_quant_config": {"weight": {"dtype": "fp4"} | groups},
            "layer_quant_config": {"*self_attn*": {"weight": rows}},
            "layer_type_quant_config": {},
            "exclude": FLOAT_GLOBS,
            "export": {"pack_method": "reorder", "weight_format": "real_quantized"},
        }

    def __call__(self, module, weight):
        if re.match(FLOATS, module) or "self_attn" in module:
            return self.attention(module, weight)
        pairs, scales = to_mxfp4(weight)
        restored = read_back(pairs.view(torch.int8), scales)
        return prefixed(module, {"weight": pairs, "weight_scale": scales}), restored


def model_opt_tensor(name):
    """One of ModelOpt's tensor classes, with the parts of the package that it calls."""
    utils = "modelopt.torch.quantization.utils"
    module = reference(f"modelopt.torch.quantization.qtensor.{name.lower()}_tensor")
    for function in ["reduce_amax", "reduce_block_amax", "reduce_block_padding"]:
        setattr(module, function, getattr(reference(f"{utils}.core_utils"), function))
    return getattr(module, f"{name}QTensor")


class ModelOpt:
    """With `mixed`, the last of its patterns that a module matches gives its algorithm."""

    def __init__(self, algorithm, mixed=None):
        self.algorithms = {".*": algorithm} | (mixed or {})
        self.config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": FLOAT_GLOBS}
        if mixed:
            self.config |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": {}, "ignore": []}

    def __call__(self, module, weight):
        if re.match(FLOATS, module) and module not in self.algorithms:
            return None
        name = [name for pattern, name in self.algorithms.items() if re.match(pattern, module)][-1]
        self.config.get("quantized_layers", {})[module] = {"quant_algo": name}
        if name == "FP8":
            return Fp8()(module, weight)
        if name == "FP8_PER_CHANNEL_PER_TOKEN":
            tensors, restored = FbgemmFp8()(module, weight)
            return {key: tensor.squeeze(1) for key, tensor in tensors.items()}, restored
        if name == "FP8_PB_WO":
            tensors, restored = Fp8([128, 128])(module, weight)
            scales = tensors.pop(f"{module}.weight_scale_inv")[:, None, :, None]
            return tensors | prefixed(module, {"weight_scale": scales}), restored
        if name == "MXFP8":
            codes, scales = model_opt_tensor(name).quantize(weight)
            tensors, restored = {}, codes.dequantize(scale=scales)
        else:
            codes, scales, second = model_opt_tensor("NVFP4").quantize(weight, 16)
            restored = codes.dequantize(scale=scales, double_scale=second, block_sizes={-1: 16})
            tensors = {"weight_scale_2": second, "input_scale": torch.tensor(0.03)}
        tensors |= {"weight": codes._quantized_data, "weight_scale": scales}
        return prefixed(module, tensors), restored
