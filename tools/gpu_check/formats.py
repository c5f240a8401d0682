"""Writers of the quantized formats, for a machine that has PyTorch and none of their tools.

A format has the `config` of its checkpoints. Its `pack` takes a linear's name and weights, and
returns the tensors to store, by their last names, and the weights that those stand for.
"""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

Tensor: TypeAlias = torch.Tensor
Packed: TypeAlias = tuple[dict[str, Tensor], Tensor]

GROUP = 64
# The linears that publishers leave as they are.
FLOATS = r".*(embed|lm_head|\.gate$|_gate$|in_proj_[ab]$|weights_proj)"


@dataclass(frozen=True)
class Format:
    config: dict[str, Any]
    pack: Callable[[str, Tensor], Packed]
    of_stacks: bool = False  # Whether it takes the tensors of all experts, and no others.


def seeded(text: str) -> Any:
    return torch.Generator().manual_seed(zlib.crc32(text.encode()))


def in_groups(weight: Tensor, group: int) -> Tensor:
    return weight.reshape(len(weight), -1, group)


def round_to_codes(
    weight: Tensor, bits: int, group: int, symmetric: bool, dtype: Any = torch.float16
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Unsigned codes, a scale and a zero for each group, and the weights that they stand for."""
    groups, top = in_groups(weight, group), 2**bits - 1
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    if symmetric:
        high = torch.maximum(-low, high)
        low = -high
    scales = ((high - low) / top).to(dtype)
    steps = scales.float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / steps).round()
    zeros = zeros.clamp(0, top)
    codes = ((groups / steps[..., None]).round() + zeros[..., None]).clamp(0, top)
    restored = (codes - zeros[..., None]) * steps[..., None]
    return codes.flatten(1).long(), scales, zeros.long(), restored.flatten(1)


def to_words(codes: Tensor, bits: int, order: list[int] | None = None) -> Tensor:
    """Packs the last axis into 32-bit words, from their low bits up."""
    count = 32 // bits
    fields = in_groups(codes, count)[..., order or list(range(count))]
    return (fields << (bits * torch.arange(count))).sum(-1).int()


def pack_awq(_module: str, weight: Tensor) -> Packed:
    codes, scales, zeros, restored = round_to_codes(weight, 4, GROUP, symmetric=False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    words = {"qweight": to_words(codes.T, 4, order), "qzeros": to_words(zeros.T, 4, order)}
    return words | {"scales": scales.T}, restored


def gptq(bits: int, act_order: bool) -> Format:
    def pack(module: str, weight: Tensor) -> Packed:
        columns = weight.shape[1]
        # Calibration gives one order to all linears that have one input.
        site = re.sub(r"([qkv]|gate|up)_proj$", "", module)
        order = torch.arange(columns)
        if act_order:
            order = torch.randperm(columns, generator=seeded(site))
        codes, scales, zeros, restored = round_to_codes(weight[:, order], bits, GROUP, False)
        places = order.argsort()
        tensors = {
            "qweight": to_words(codes[:, places], bits).T,
            "qzeros": to_words(zeros.T, bits),
            "scales": scales.T,
            "g_idx": (places // GROUP).int(),
        }
        return tensors, restored[:, places]

    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": False}
    return Format(config | {"desc_act": act_order, "checkpoint_format": "gptq_v2"}, pack)


def paroquant(rounds: int) -> Format:
    def pack(module: str, weight: Tensor) -> Packed:
        tensors, restored = pack_awq(module, weight)
        columns, draw = weight.shape[1], {"generator": seeded(module)}
        pairs = torch.rand(rounds, columns // GROUP, GROUP, **draw).argsort()
        angles = torch.randn(rounds, columns // 2, **draw).half()
        scales = (0.5 + torch.rand(1, columns, **draw)).half()
        # Each row starts as one channel of the input, and is scaled and turned as that would be.
        images = torch.diag(scales[0].float())
        places = (pairs + GROUP * torch.arange(columns // GROUP)[:, None]).reshape(rounds, -1, 2)
        for pair, angle in zip(places, angles.float(), strict=True):
            first, second = images[:, pair[:, 0]], images[:, pair[:, 1]]
            images[:, pair[:, 0]] = first * angle.cos() + second * angle.sin()
            images[:, pair[:, 1]] = second * angle.cos() - first * angle.sin()
        rotation = {"pairs": pairs.flatten(1).short(), "theta": angles, "channel_scales": scales}
        return tensors | rotation, restored @ images.T

    config = {"quant_method": "paroquant", "bits": 4, "group_size": GROUP, "krot": rounds}
    return Format(config, pack)


def round_to_fp8(weight: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, a scale for each block, and the weights that they stand for."""
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    scales = peaks / torch.finfo(torch.float8_e4m3fn).max
    rows, columns = weight.shape
    steps = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
    codes = (weight / steps).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * steps


def pack_fp8_blocks(_module: str, weight: Tensor) -> Packed:
    codes, scales, restored = round_to_fp8(weight, GROUP, GROUP)
    return {"weight": codes, "weight_scale_inv": scales}, restored


def pack_fp8_channels(_module: str, weight: Tensor) -> Packed:
    codes, scales, restored = round_to_fp8(weight, 1, weight.shape[1])
    return {"weight": codes, "weight_scale": scales}, restored


def pack_fp8_tensor(_module: str, weight: Tensor) -> Packed:
    codes, scales, restored = round_to_fp8(weight, *weight.shape)
    return {"weight": codes, "weight_scale": scales.reshape(())}, restored


def pack_w4a16(_module: str, weight: Tensor) -> Packed:
    codes, scales, _, restored = round_to_codes(weight, 4, GROUP, True, torch.bfloat16)
    shape = torch.tensor(weight.shape)
    tensors = {"weight_packed": to_words(codes, 4), "weight_scale": scales, "weight_shape": shape}
    return tensors, restored


def pack_int8_channels(_module: str, weight: Tensor) -> Packed:
    codes, scales, _, restored = round_to_codes(weight, 8, weight.shape[1], True, torch.float32)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, restored


def round_to_fp4(weight: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs of E2M1 codes, and the weights that they stand for."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    steps = scales.repeat_interleave(weight.shape[-1] // scales.shape[-1], -1)
    codes = torch.bucketize(weight.abs() / steps, (sizes[1:] + sizes[:-1]) / 2)
    restored = sizes[codes] * weight.sign() * steps
    codes += 8 * (weight < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), restored


def peaks_of(weight: Tensor, group: int) -> Tensor:
    return weight.unflatten(-1, (-1, group)).abs().amax(-1)


def pack_nvfp4(_module: str, weight: Tensor) -> Packed:
    second = weight.abs().max() / (6 * 448)
    scales = (peaks_of(weight, 16) / 6 / second).clamp(max=448).to(torch.float8_e4m3fn)
    pairs, restored = round_to_fp4(weight, scales.float() * second)
    return {"weight": pairs, "weight_scale": scales, "weight_scale_2": second}, restored


def pack_mxfp4(_module: str, weight: Tensor) -> Packed:
    exponents = (peaks_of(weight, 32) / 6).log2().ceil()
    pairs, restored = round_to_fp4(weight, exponents.exp2())
    return {"weight": pairs, "weight_scale": (exponents + 127).byte()}, restored


def pack_mxfp4_blocks(module: str, weight: Tensor) -> Packed:
    tensors, restored = pack_mxfp4(module, weight)
    blocks = tensors["weight"].unflatten(-1, (-1, 16))
    return {"blocks": blocks, "scales": tensors["weight_scale"]}, restored


def pack_mxfp8(_module: str, weight: Tensor) -> Packed:
    exponents = (peaks_of(weight, 32) / 448).log2().ceil()
    steps = exponents.exp2().repeat_interleave(32, -1)
    codes = (weight / steps).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": (exponents + 127).byte()}, codes.float() * steps


def compressed_tensors(storage: str, **weights: object) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [f"re:{FLOATS}"],
    }


AWQ = Format({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}, pack_awq)
FP8_BLOCKS = Format(
    {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [GROUP, GROUP]}, pack_fp8_blocks
)
FP8_CHANNELS = Format(
    compressed_tensors("float-quantized", num_bits=8, type="float", strategy="channel"),
    pack_fp8_channels,
)
MODELOPT_FP8 = Format(
    {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}, pack_fp8_tensor
)
MODELOPT_NVFP4 = Format(MODELOPT_FP8.config | {"quant_algo": "NVFP4"}, pack_nvfp4)
MXFP4_BLOCKS = Format({"quant_method": "mxfp4"}, pack_mxfp4_blocks, of_stacks=True)
QUARK_MXFP4 = Format(
    {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}, pack_mxfp4
)
MXFP8 = Format({"quant_method": "mxfp8"}, pack_mxfp8)
FBGEMM_FP8 = replace(FP8_CHANNELS, config={"quant_method": "fbgemm_fp8"})
AUTO_ROUND = replace(
    AWQ, config=AWQ.config | {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}
)
INT8_CHANNELS = Format(
    compressed_tensors("int-quantized", num_bits=8, strategy="channel"), pack_int8_channels
)
W4A16 = Format(
    compressed_tensors("pack-quantized", num_bits=4, strategy="group", group_size=GROUP), pack_w4a16
)
