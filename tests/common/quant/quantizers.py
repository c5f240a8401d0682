"""Quantizers made of the public tools' own packing and unpacking code.

A codec has the `config` of its checkpoints. Called with a module's name and weights, it returns
the tensors to store, and the weights that the tool reads back from them; or None to keep floats.
It may have a method `stack` that does the same for the tensor of all experts of a layer.
"""

import re
import types
import zlib

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.common.quant.references import reference

FLOATS = r".*(embed|lm_head|\.gate$|_gate$|in_proj_[ab]$|weights_proj)"


def generator(text):
    return torch.Generator().manual_seed(zlib.crc32(text.encode()))


def group_table(module, columns, size):
    """Shuffled, and alike for linears with one input, as calibration makes them."""
    site = re.sub(r"(self_attn\.[qkv]_proj|attention\.query_key_value)$", "qkv", module)
    site = site.replace("attention.dense", "self_attn.o_proj").replace("up_proj", "gate_proj")
    return (torch.randperm(columns, generator=generator(site)) // size).int()


def extremes(weight, height, width):
    """The least and the greatest weight of each block, or zero."""
    blocks = (height, width)
    pool = torch.nn.functional.max_pool2d
    low, high = (pool(side[None], blocks, ceil_mode=True)[0] for side in (-weight, weight))
    return -low.clamp(min=0), high.clamp(min=0)


def prefixed(module, tensors):
    return {f"{module}.{name}": tensor.contiguous() for name, tensor in tensors.items()}


class CompressedTensors:
    """Takes config groups, of which the last that targets a module counts."""

    def __init__(self, *groups, scales=torch.bfloat16, ignore=FLOATS):
        self.groups = [QuantizationScheme(**{"targets": ["Linear"]} | group) for group in groups]
        self.scales = scales
        self.ignore = ignore
        formats = {group["format"] for group in groups}
        self.config = QuantizationConfig(
            config_groups={f"group_{i}": group for i, group in enumerate(self.groups)},
            format=formats.pop() if len(formats) == 1 else "mixed-precision",
            quantization_status="compressed",
            ignore=[f"re:{ignore}"],
        ).model_dump(mode="json")

    def __call__(self, module, weight):
        if re.match(self.ignore, module):
            return None
        scheme = [
            group
            for group in self.groups
            if any(t[:3] != "re:" or re.match(t[3:], module) for t in group.targets)
        ][-1]
        args = scheme.weights
        rows, columns = weight.shape
        state = {"weight": weight}
        if args.actorder == "group":
            state["weight_g_idx"] = group_table(module, columns, args.group_size)
            weight = weight[:, state["weight_g_idx"].argsort()]
        block = {"tensor": (rows, columns), "channel": (1, columns), "group": (1, args.group_size)}
        block["tensor_group"] = block["group"]
        low, high = extremes(weight, *block.get(args.strategy, args.block_structure))
        if args.strategy == "tensor":
            low, high = low.reshape(1), high.reshape(1)
        second = None
        if args.strategy == "tensor_group":
            second = state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scale, state["weight_zero_point"] = calculate_qparams(low, high, args, second)
        # The library multiplies in the type of the scales.
        state["weight_scale"] = scale.to(self.scales).float()

        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        stored = compressor.compress(state, scheme)
        if args.strategy == "block":  # Left to itself, it guesses the size of the blocks.
            zeros = stored.get("weight_zero_point")
            restored = dequantize(stored["weight"], stored["weight_scale"], zeros, args)
        elif second is not None:  # Left to itself, it rounds the weights to BF16.
            codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, columns, torch.float32)
            restored = dequantize(codes, stored["weight_scale"].float(), global_scale=second)
            stored["input_global_scale"] = torch.tensor([30.0])
        else:
            restored = compressor.decompress(stored, scheme)["weight"]
        if stored["weight_scale"].itemsize > 1:
            stored["weight_scale"] = stored["weight_scale"].to(self.scales)
        if scheme.input_activations and not scheme.input_activations.dynamic:
            stored["input_scale"] = torch.tensor([0.03])
        return prefixed(module, stored), restored


def packed(bits, **weights):
    return {"format": "pack-quantized", "weights": {"num_bits": bits, **weights}}


def int8(**weights):
    activations = {"strategy": "token", "dynamic": True}
    return {"format": "int-quantized", "weights": weights, "input_activations": activations}


def fp8(**weights):
    activations = {"type": "float", "strategy": "tensor"}
    weights |= {"type": "float"}
    return {"format": "float-quantized", "weights": weights, "input_activations": activations}


def nvfp4():
    weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    weights["scale_dtype"] = torch.float8_e4m3fn
    return {"format": "nvfp4-pack-quantized", "weights": weights}


MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}


def mxfp4():
    return {"format": "mxfp4-pack-quantized", "weights": MX | {"num_bits": 4}}


def mxfp8():
    return {"format": "mxfp8-quantized", "weights": MX | {"num_bits": 8}}


class Fp8:
    """As DeepSeek stores it or, without blocks, as AutoFP8 does."""

    def __init__(self, block=None):
        strategy = {"strategy": "block", "block_structure": block} if block else {}
        self.inner = CompressedTensors(fp8(**strategy), scales=torch.float32)
        self.config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
        self.config["activation_scheme"] = "dynamic" if block else "static"

    def __call__(self, module, weight):
        result = self.inner(module, weight)
        if result and self.config["weight_block_size"]:
            tensors = result[0]
            del tensors[f"{module}.input_scale"]
            tensors[f"{module}.weight_scale_inv"] = tensors.pop(f"{module}.weight_scale")
        return result


def linear_of(weight):
    rows, columns = weight.shape
    weight = types.SimpleNamespace(data=weight, device=weight.device)
    return types.SimpleNamespace(weight=weight, bias=None, out_features=rows, in_features=columns)


class Awq:
    def __init__(self, group):
        self.config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}

    def __call__(self, module, weight):
        if re.match(FLOATS, module):
            return None
        group = self.config["group_size"] % (weight.shape[1] + 1)  # -1 means all.
        options = types.SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
        quantizer = reference("awq.quantize.quantizer").AwqQuantizer
        rounded, scales, zeros = quantizer.pseudo_quantize_tensor(options, weight)
        gemm = reference("awq.modules.linear.gemm")
        gemm.get_best_device = lambda: "cpu"
        layer = gemm.WQLinear_GEMM.from_linear(
            linear_of(rounded), 4, group, scales=scales.T, zeros=zeros.T
        )
        restored = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
        return prefixed(module, layer.state_dict()), restored.T


class ParoQuant:
    def __init__(self, group=128, rounds=8):
        self.awq = Awq(group)
        self.config = {"quant_method": "paroquant", "bits": 4, "group_size": group, "krot": rounds}

    def __call__(self, module, weight):
        if not (result := self.awq(module, weight)):
            return None
        tensors, restored = result
        group, rounds = self.config["group_size"], self.config["krot"]
        columns = weight.shape[1]
        prefix = re.sub(r"experts\.\d+\.(gate|up)_proj\.", "experts.gate_up_weight_", f"{module}.")
        prefix = re.sub(r"experts\.\d+\.down_proj\.", "experts.down_weight_", prefix)
        draw = {"generator": generator(prefix)}
        order = torch.rand(rounds, columns // group, group, **draw).argsort()
        rotation = {
            "pairs": order.reshape(rounds, columns).short(),
            "theta": torch.randn(rounds, columns // 2, **draw).half(),
            "channel_scales": (0.5 + torch.rand(1, columns, **draw)).half(),
        }
        # Where each channel goes, for all groups at once.
        rotate = reference("gptqmodel.utils.paroquant").apply_paroquant_rotation_reference
        images = rotate(torch.eye(group).repeat(1, columns // group), *rotation.values(), group)
        by_group = (-1, columns // group, group)
        folded = torch.einsum("ogj,kgj->ogk", restored.reshape(by_group), images.reshape(by_group))
        return tensors | {prefix + name: part for name, part in rotation.items()}, folded.flatten(1)


class Gptq:
    """With `unlike`, no two linears have the same order."""

    def __init__(self, bits, group, *, unlike=False, **config):
        self.config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False}
        self.config |= {"desc_act": False, "checkpoint_format": "gptq"} | config
        self.unlike = unlike

    def options(self, module):
        if re.match(FLOATS, module) and not (module == "lm_head" and self.config.get("lm_head")):
            return None
        for pattern, changes in self.config.get("dynamic", {}).items():
            if re.match(pattern.removeprefix("-:").removeprefix("+:"), module):
                return None if pattern.startswith("-:") else self.config | changes
        return self.config

    def __call__(self, module, weight):
        if not (options := self.options(module)):
            return None
        bits, columns = options["bits"], weight.shape[1]
        group = options["group_size"] % (columns + 1)
        groups = (torch.arange(columns) // group).int()
        if options["desc_act"]:
            groups = group_table(module + "!" * self.unlike, columns, group)
        weight = weight.clone()
        weight[1::5, groups == 0] = weight[1::5, groups == 0].abs()  # Their zero is 0.
        low, high = extremes(weight[:, groups.argsort()], 1, group)
        if options["sym"]:
            low, high = -torch.maximum(-low, high), torch.maximum(-low, high)
        scales = (high - low) / (2**bits - 1)
        zeros = torch.full_like(low, 2 ** (bits - 1)) if options["sym"] else (-low / scales).round()

        qlinear = reference("gptqmodel.nn_modules.qlinear")
        qlinear.PLANAR_BITS = ()
        qlinear.BaseQuantLinear.validate = classmethod(lambda *_, **__: (True, None))
        layer = qlinear.PackableQuantLinear(
            bits=bits,
            group_size=group,
            desc_act=options["desc_act"],
            sym=options["sym"],
            in_features=columns,
            out_features=weight.shape[0],
            bias=False,
            pack_dtype=torch.int32,
            backend=None,
            adapter=None,
            enable_wf_unsqueeze=True,
        )
        layer.dequant_dtype = torch.int16
        layer.pack_original(linear_of(weight), scales, zeros, groups)
        restored = layer.float().dequantize_weight().T
        if options["checkpoint_format"] == "gptq":
            convert = reference("gptqmodel.utils.model")
            convert.BaseQuantLinear = qlinear.BaseQuantLinear
            convert.convert_gptq_v2_to_v1_format_module(layer, layer)
        return prefixed(module, layer.half().state_dict()), restored


class AutoRound:
    """`extra` changes the options of the modules that its keys end."""

    def __init__(self, packing, extra=None):
        self.config = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
        self.config |= {"bits": 4, "group_size": 64, "sym": False, "extra_config": extra or {}}

    def __call__(self, module, weight):
        options = dict(self.config)
        for pattern, changes in self.config["extra_config"].items():
            if re.search(f"{pattern}$", module):
                options |= changes | {"listed": True}
        bits, group = options["bits"], options["group_size"]
        if bits == 16 or (re.match(FLOATS, module) and "listed" not in options):
            return None
        if options["packing_format"].endswith("awq"):
            return Awq(group)(module, weight)
        less_one = options["packing_format"].endswith("gptq")
        tool = reference("auto_round_extension.torch.qlinear_torch" + "_zp" * less_one)
        tool.get_packing_device = lambda _: "cpu"
        rows, columns = weight.shape
        low, high = extremes(weight, 1, group)
        scales = (high - low) / (2**bits - 1)
        layer = tool.QuantLinear(bits, group, columns, rows, bias=False)
        layer.device = "cpu"
        layer.pack(linear_of(weight), scales, (-low / scales).round())
        tensors = prefixed(module, layer.state_dict())
        return tensors, layer.float()(torch.eye(columns)).T
