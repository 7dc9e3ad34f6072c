"""One of each form in which checkpoints reach the matrix kernel."""

import torch

from stoker.checkpoint.quantized import E2M1, INT4, LEVELS, NF4, UINT4, Quantization

FORMATS = {
    "dense": None,
    "fp8": Quantization("e4m3", 0),
    "fp8-blocks": Quantization("e4m3", 128),
    "int8": Quantization("int8", 32, "bfloat16"),
    "awq": Quantization("4bit", 128, "float16", UINT4, has_zeros=True),
    "gptq-ordered": Quantization("4bit", 128, "float16", INT4, reordered=True),
    "nf4": Quantization("4bit", 64, "float32", NF4),
    "int4": Quantization("4bit", 32, "bfloat16", LEVELS),
    "mxfp4": Quantization("4bit", 32, "e8m0", E2M1),
}
SCALE_TYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "e8m0": torch.uint8,
}
