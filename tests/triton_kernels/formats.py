"""One of each form in which checkpoints reach the matrix kernel."""

from stoker.checkpoint.quantized import (
    E2M1,
    INT4,
    INT5,
    INT6,
    NF4,
    UINT4,
    UINT5,
    Quantization,
)

# A table is an argument of the kernel, so this one stands for all that hold small integers.
TABLE = tuple(float(n * abs(n) + n) for n in range(-8, 8))
SUPERBLOCKS = {"super_dtype": "float16", "superblock_size": 256}
ON_LOADING = {"super_dtype": "bfloat16", "superblock_size": 256}
FORMATS = {
    "dense": None,
    "fp8": Quantization("e4m3", 0),
    "fp8-blocks": Quantization("e4m3", 128),
    "w8a8": Quantization("e4m3", 0, rounds_inputs=True),
    "w8a8-blocks": Quantization("e4m3", 128, rounds_inputs=True),
    "int8": Quantization("int8", 32, "bfloat16"),
    "awq": Quantization("4bit", 128, "float16", UINT4, has_zeros=True),
    "gptq-ordered": Quantization("4bit", 128, "float16", INT4, reordered=True),
    "nf4": Quantization("4bit", 64, "float32", NF4),
    "int4": Quantization("4bit", 32, "int8", TABLE, **ON_LOADING),
    "int5": Quantization("5bit", 32, "int8", INT5, **ON_LOADING),
    "int6": Quantization("6bit", 32, "int8", INT6, **ON_LOADING),
    "mxfp4": Quantization("4bit", 32, "e8m0", E2M1),
    "mxfp8": Quantization("e4m3", 32, "e8m0"),
    "nvfp4": Quantization("4bit", 16, "e4m3", E2M1, super_dtype="float32"),
    "q8_0": Quantization("int8", 32, "float16"),
    "q4_0": Quantization("4bit", 32, "float16", INT4),
    "q4_1": Quantization("4bit", 32, "float16", UINT4, has_offsets=True),
    "q5_0": Quantization("5bit", 32, "float16", INT5),
    "q5_1": Quantization("5bit", 32, "float16", UINT5, has_offsets=True),
    "q2_k": Quantization("4bit", 16, "int8", UINT4, has_offsets=True, **SUPERBLOCKS),
    "q3_k": Quantization("4bit", 16, "int8", INT4, **SUPERBLOCKS),
    "q4_k": Quantization("4bit", 32, "int8", UINT4, has_offsets=True, **SUPERBLOCKS),
    "q5_k": Quantization("5bit", 32, "int8", UINT5, has_offsets=True, **SUPERBLOCKS),
    "q6_k": Quantization("6bit", 16, "int8", INT6, **SUPERBLOCKS),
    "iq4_nl": Quantization("4bit", 32, "float16", TABLE),
    "iq4_xs": Quantization("4bit", 32, "int8", TABLE, **SUPERBLOCKS),
    "iq2_xs": Quantization("4bit", 16, "int8", TABLE, **SUPERBLOCKS),
}
