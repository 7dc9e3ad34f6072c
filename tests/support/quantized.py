"""Rewrites a tiny checkpoint in a quantised format, laid out like the published ones.

Each writer gives the tensors of one matrix, and what the format's own library reads from them.
The libraries are imported late, since they take seconds.
"""

import functools
import importlib
import json
import re
import shutil
import sys
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from stoker.backends.torch.interface import Packed
from stoker.backends.torch.online_quant import quantize_rows
from stoker.backends.torch.quantization import decode
from tests.support.checkpoints import edit_config, rewrite_tensors, split_gpt_oss_experts

# Sizes that every format can pack, to pass to `random_model`.
PACKABLE = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
PACKABLE |= {"head_dim": 32}
PROJECTIONS = r"\.layers\.\d+\.(self_attn|mlp|block_sparse_moe|experts"
PROJECTIONS += r"|linear_attn|mixer|mamba|shared_mlp|conv|feed_forward|ffn)\."
PROJECTIONS += r".*(proj|w\d|in_proj_\w+|put_linear)(\.weight)?$|\.c_\w+\.weight$"
EXPERTS = r"\.experts\..*(proj|w\d)(\.weight)?$"


class Writer(NamedTuple):
    config: dict
    encode: Callable  # a float32 [out, in] matrix to its parts, and the matrix that they stand for


def quantize(folder, writer, only=PROJECTIONS, *, stacked=False, experts="experts", **settings):
    """Quantise the matrices that match `only`, in place, and add `settings` to the format's config.

    Experts are taken apart, unless `stacked`. The result is a new folder beside this one, with a
    float32 checkpoint of the values that the quantised one stands for.
    """
    writer = WRITERS[writer] if isinstance(writer, str) else writer
    family = json.loads((folder / "config.json").read_text())["model_type"]
    twin = shutil.copytree(folder, folder.with_name(f"{folder.name}-decoded"))
    original = load_file(folder / "model.safetensors")
    values = {n: x.float().clone() if x.is_floating_point() else x for n, x in original.items()}
    views = values if stacked else _split(values, family, experts)  # these write through
    stored, dtype = {}, next(x.dtype for x in original.values() if x.is_floating_point())
    for name, view in views.items():
        if re.search("vision|visual", name) or view.ndim < 2 or not re.search(only, name):
            stored[name] = view.to(dtype) if view.is_floating_point() else view
            continue
        turned = family == "gpt2" or (family == "gpt_oss" and view.ndim == 3)
        for part, tensor in _encode(writer, view.mT if turned else view).items():
            stored[_part_name(name, part)] = tensor
    rewrite_tensors(folder, lambda _: stored)
    rewrite_tensors(twin, lambda _: values)
    edit_config(folder, quantization_config=writer.config | settings)
    return twin


def _split(tensors, family, experts):
    if family == "gpt_oss":
        return split_gpt_oss_experts(tensors, experts)
    split = {}
    for name, tensor in tensors.items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            split[name] = tensor
            continue
        module, parts = name.rpartition(".")[0], ["gate", "up"] if "gate" in name else ["down"]
        for number, matrix in enumerate(tensor.mT if family.startswith("llama4") else tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                split[f"{module}.{number}.{part}_proj.weight"] = rows
    return split


def _encode(writer, view):
    if view.ndim == 3:
        each = [_encode(writer, matrix) for matrix in view]
        return {part: torch.stack([parts[part] for parts in each]) for part in each[0]}
    parts, decoded = writer.encode(view.contiguous().clone())
    assert (decoded - view).norm() < 0.25 * view.norm()
    view.copy_(decoded)
    return parts


def _part_name(name, part):
    if name.endswith(".weight"):
        return f"{name.removesuffix('.weight')}.{part}"
    return name + part.removeprefix("weight")


def _ranges(matrix, rows, columns):
    """The least and greatest value in each block. Those at the edges may be short."""
    size = (rows or matrix.shape[0], columns or matrix.shape[1])

    def greatest(values):
        return torch.nn.functional.max_pool2d(values[None], size, ceil_mode=True)[0]

    return -greatest(-matrix), greatest(matrix)


def compressed_tensors(storage, activations=None, *, shuffled=False, **weights):
    def encode(matrix):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams

        args = QuantizationArgs(**weights)
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        compressor = BaseCompressor.get_value_from_registry(storage)
        block = args.block_structure or (int(args.strategy != "tensor"), args.group_size)
        scale, zero = calculate_qparams(*_ranges(matrix, *block), args)
        scale = scale.bfloat16().reshape(1 if args.strategy == "tensor" else scale.shape)
        state = {"weight": matrix, "weight_scale": scale.float()}
        if not args.symmetric:
            state["weight_zero_point"] = zero
        parts = compressor.compress(state, scheme)
        decoded = compressor.decompress(parts, scheme)["weight"]
        if activations and not activations["dynamic"]:
            parts["input_scale"] = torch.tensor([0.02], dtype=torch.bfloat16)
        return parts | {"weight_scale": scale}, decoded

    def encode_shuffled(matrix):
        """Current versions no longer write a `g_idx`, so the columns are moved here."""
        from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

        order = torch.randperm(matrix.shape[1])
        parts, decoded = encode(matrix[:, order])
        codes = unpack_from_int32(parts["weight_packed"], weights["num_bits"], matrix.shape)
        parts["weight_packed"] = pack_to_int32(codes[:, order.argsort()], weights["num_bits"])
        parts["weight_g_idx"] = (order.argsort() // weights["group_size"]).int()
        return parts, decoded[:, order.argsort()]

    described = {"symmetric": True, "actorder": "group" if shuffled else None} | weights
    group = {"targets": ["Linear"], "weights": described, "input_activations": activations}
    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    config |= {"format": storage, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return Writer(config, encode_shuffled if shuffled else encode)


def block_floats(preset, storage):
    def encode(matrix):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization import preset_name_to_scheme
        from compressed_tensors.quantization.lifecycle.forward import dequantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme = preset_name_to_scheme(preset, ["Linear"])
        args, state = scheme.weights, {"weight": matrix}
        whole = generate_gparam(matrix.min(), matrix.max()) if size == 16 else None
        state["weight_scale"], _ = calculate_qparams(*_ranges(matrix, 1, size), args, whole)
        if whole is not None:
            state |= {"weight_global_scale": whole, "input_global_scale": torch.tensor([9.0])}
        parts = BaseCompressor.get_value_from_registry(storage).compress(state, scheme)
        codes = parts.get("weight")
        if codes is None:  # its `decompress` would round the result to bfloat16
            codes = unpack_fp4_from_uint8(parts["weight_packed"], *matrix.shape, torch.float32)
        return parts, dequantize(codes, state["weight_scale"], args=args, global_scale=whole)

    size = 16 if preset == "NVFP4" else 32
    weights = {"type": "float", "num_bits": int(preset[-1]), "group_size": size, "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": storage, "config_groups": groups}
    return Writer(config | {"ignore": ["lm_head"]}, encode)


def modelopt(algorithm, writer):
    """ModelOpt takes long to import, so this renames what another writer gives."""

    def encode(matrix):
        parts, decoded = writer.encode(matrix)
        if "weight_global_scale" in parts:
            parts["weight_scale_2"] = 1 / parts.pop("weight_global_scale").reshape(())
            parts["input_scale"] = 1 / parts.pop("input_global_scale").reshape(())
        return {name.removesuffix("_packed"): part for name, part in parts.items()}, decoded

    config = {"quant_method": "modelopt", "quant_algo": algorithm}
    return Writer(config | {"ignore": ["lm_head"]}, encode)


def fp8(block=None):
    def encode(matrix):
        from transformers.integrations import finegrained_fp8

        size = block or matrix.shape
        scale = _ranges(matrix.abs(), *size)[1] / 448
        spread = scale.repeat_interleave(size[0], 0).repeat_interleave(size[1], 1)
        spread = spread[: len(matrix), : matrix.shape[1]]
        codes = (matrix / spread).to(torch.float8_e4m3fn)
        if block:
            parts = {"weight_scale_inv": scale}
        else:
            parts = {"weight_scale": scale.reshape(()), "input_scale": torch.tensor(0.02)}
        decode = getattr(finegrained_fp8, "_dequantize_fp8_weight", None)  # not in 5.17
        decoded = decode(codes, scale, size, torch.float32) if decode else codes.float() * spread
        return parts | {"weight": codes}, decoded

    config = {"quant_method": "fp8", "activation_scheme": "dynamic" if block else "static"}
    return Writer(config | {"weight_block_size": block}, encode)


def gptqmodel_fp8():
    """Its `weight_scale_inv` is what the weights were multiplied by."""

    def encode(matrix):
        gain = 448 / matrix.abs().amax(1)
        codes = (matrix * gain[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": gain}, codes.float() / gain[:, None]

    config = {"quant_method": "fp8", "format": "float8_e4m3fn", "weight_scale_method": "row"}
    return Writer(config | {"weight_scale_semantics": "inverse"}, encode)


def mxfp4():
    def encode(matrix):
        from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

        blocks = matrix.unflatten(1, (-1, 32))
        exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
        distances = (blocks / exponents.exp2())[..., None] - torch.tensor(FP4_VALUES)
        codes = distances.abs().argmin(-1).byte()
        packed, scales = codes[..., 0::2] | codes[..., 1::2] << 4, (exponents[..., 0] + 127).byte()
        decoded = convert_moe_packed_tensors(packed[None], scales[None], dtype=torch.float32)
        return {"weight_blocks": packed, "weight_scales": scales}, decoded[0].T

    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    return Writer({"quant_method": "mxfp4", "modules_to_not_convert": [*spared, "lm_head"]}, encode)


@functools.cache
def _bitsandbytes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # or importing it asks the hub for a kernel
        return importlib.import_module("bitsandbytes.functional")


def bitsandbytes(kind="nf4", *, nested=False, **options):
    def encode(matrix):
        library = _bitsandbytes()
        codes, state = library.quantize_4bit(
            matrix, quant_type=kind, compress_statistics=nested, **options
        )
        parts = {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
        state.shape = (1, matrix.numel())  # its CPU code misreads a block that spans two rows
        decoded = library.dequantize_4bit(codes, state).reshape(matrix.shape)
        return parts | {"weight": codes}, decoded

    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}
    config |= {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested}
    return Writer(config | {"llm_int8_skip_modules": None}, encode)


def _rounded(matrix, groups, bits, symmetric):
    """As [in, out] codes from 0, with [groups, out] zeros and float16 scales."""
    columns, top = matrix.T, 2**bits - 1
    members = [columns[groups == group] for group in range(groups.max() + 1)]
    low, high = (torch.stack([f(m, 0) for m in members]) for f in (torch.amin, torch.amax))
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(1, top)
    if not symmetric:
        zeros[:, ::19] = 0  # as for a group with no negative weight
    codes = ((columns / scales[groups]).round() + zeros[groups]).clamp(0, top)
    return codes.int(), zeros.int(), scales


def _words(codes, bits, axis):
    from compressed_tensors.compressors import pack_to_int32

    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits, packed_dim=axis)


def awq(group_size):
    def pack(codes):
        return _words(codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4, 1)

    def encode(matrix):
        from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

        groups = torch.arange(matrix.shape[1]) // group_size
        codes, zeros, scales = _rounded(matrix, groups, 4, symmetric=False)
        parts = {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales}
        codes, scales, zeros = AutoAWQConverter()._convert_gemm_module(**parts)
        return parts, (codes.float() - zeros[:, groups]) * scales[:, groups]

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    return Writer(config | {"zero_point": True, "modules_to_not_convert": None}, encode)


def gptq(group_size, *, bits=4, sym=True, desc_act=False, checkpoint_format="gptq"):
    """GPTQ's libraries are heavy to install, so the expected values are from before packing."""

    def encode(matrix):
        places = (torch.randperm if desc_act else torch.arange)(matrix.shape[1])
        groups = places // (group_size if group_size > 0 else len(places))
        codes, zeros, scales = _rounded(matrix, groups, bits, sym)
        parts = {"qweight": _words(codes, bits, 0), "scales": scales, "g_idx": groups.int()}
        parts["qzeros"] = _words(zeros, bits, 1)
        if checkpoint_format == "gptq":  # GPTQModel takes the ones from whole words
            parts["qzeros"] -= {4: 0x11111111, 8: 0x01010101}[bits]
        return parts, ((codes - zeros[groups]) * scales[groups].float()).T

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    return Writer(config | {"desc_act": desc_act, "checkpoint_format": checkpoint_format}, encode)


def _eight_bit(kind, strategy, activations, **weights):
    inputs = {"num_bits": 8, "type": kind, "strategy": activations}
    inputs["dynamic"] = activations != "tensor"
    weights |= {"num_bits": 8, "type": kind, "strategy": strategy}
    return compressed_tensors(f"{kind}-quantized", inputs, **weights)


_packed = functools.partial(compressed_tensors, "pack-quantized", type="int", strategy="group")
NVFP4 = block_floats("NVFP4", "nvfp4-pack-quantized")

WRITERS = {
    "fp8-dynamic": _eight_bit("float", "channel", "token"),
    "fp8-static": _eight_bit("float", "tensor", "tensor"),
    "fp8-block": _eight_bit("float", "block", "token", block_structure=[128, 128]),
    "w8a8": _eight_bit("int", "channel", "token"),
    "w8a16": _packed(num_bits=8, group_size=64),
    "w4a16": _packed(num_bits=4, group_size=64),
    "w4a16-asymmetric": _packed(num_bits=4, group_size=32, symmetric=False),
    "w4a16-actorder": _packed(num_bits=4, group_size=32, shuffled=True),
    "nvfp4": NVFP4,
    "mxfp4-packed": block_floats("MXFP4", "mxfp4-pack-quantized"),
    "mxfp8": block_floats("MXFP8", "mxfp8-quantized"),
    "modelopt-nvfp4": modelopt("NVFP4", NVFP4),
    "fp8": fp8([128, 128]),
    "fp8-tensor": fp8(),
    "fp8-gptqmodel": gptqmodel_fp8(),
    "mxfp4": mxfp4(),
    "nf4": bitsandbytes(),
    "nf4-nested": bitsandbytes(nested=True),
    "fp4-wide-blocks": bitsandbytes("fp4", blocksize=128, quant_storage=torch.bfloat16),
    "awq": awq(64),
    "gptq": gptq(128),
    "gptq-desc-act": gptq(32, sym=False, desc_act=True),
    "gptq-v2-one-group": gptq(-1, sym=False, checkpoint_format="gptq_v2"),
    "gptq-int8": gptq(64, bits=8, desc_act=True),
}


def packed(matrix, form):
    """By the torch backend's quantiser."""
    return quantize_rows(matrix.float(), form)


def values_of(matrix, form, num_inputs):
    """Of a `Quantized`, in float32, by the torch backend's decoder."""
    arrays = {name: getattr(each, "array", each) for name, each in vars(matrix).items()}
    tensors = {name: torch.tensor(each.copy()) for name, each in arrays.items() if each is not None}
    return decode(Packed(form, num_inputs, **tensors)).numpy()
