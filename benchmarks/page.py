"""A page's time to first token at Qwen3-VL-2B's shape, and what it does to another stream.

    python benchmarks/page.py [--layers 3] [--runs stream stoker float32 bfloat16]

The weights are made up. `stoker` and `stream` run stoker alone and beside a decoding request, and
the two types run transformers with SDPA. Each is timed from the bytes of a 1,000 by 1,400 JPEG.
They run one after another, since transformers takes 9 GB in float32. A whole run takes minutes on
a few cores, and `--layers` shortens both the tower and the decoder.
"""

from __future__ import annotations

import argparse
import asyncio
import io
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from stoker import AsyncEngineArgs, AsyncLLM, SamplingParams, machine

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
TEXT |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "out_hidden_size": 2048}
PIXELS = {"size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}, "patch_size": 16}
NAMES = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
PROMPT = "<|vision_start|><|image_pad|><|vision_end|>Read this page."
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


def write_configs(folder: Path, layers: int | None) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens(NAMES, special_tokens=True)
    tokenizer.save_pretrained(folder)
    keys = (f"{name}_token_id" for name in ("vision_start", "vision_end", "image", "video"))
    ids = dict(zip(keys, tokenizer.convert_tokens_to_ids(NAMES), strict=True))
    text, tower = dict(TEXT), TOWER | {"deepstack_visual_indexes": [5, 11, 17]}
    if layers:
        text["num_hidden_layers"] = layers
        tower |= {"depth": layers, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(
        text_config=text, vision_config=tower, tie_word_embeddings=True, **ids
    )
    config.save_pretrained(folder)
    Qwen2VLImageProcessorPil(**PIXELS).save_pretrained(folder)


def page(seed: int, size: tuple[int, int] = (1000, 1400)) -> bytes:
    blotches = np.random.default_rng(seed).integers(0, 256, (140, 100, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blotches).resize(size).save(file, "JPEG")
    return file.getvalue()


async def stoker(folder: Path, runs: list[str], quantization: str | None) -> None:
    settings = {"load_format": "dummy", "max_model_len": 4096, "quantization": quantization}
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(folder), **settings))
    arrivals: list[float] = []

    async def first_token(jpeg: bytes) -> str:
        began, prompt = time.perf_counter(), {"prompt": PROMPT, "multi_modal_data": {"image": jpeg}}
        [result] = [each async for each in llm.generate(prompt, ONE_TOKEN, "page")]
        return f"{time.perf_counter() - began:6.1f} s for {len(result.prompt_token_ids)} tokens"

    async def stream() -> None:
        params = SamplingParams(max_tokens=4000, ignore_eos=True, seed=0)
        async for _ in llm.generate("Tell me a long story about the sea.", params, "stream"):
            arrivals.append(time.perf_counter())

    await first_token(page(0, (256, 256)))
    if "stream" in runs:
        streaming = asyncio.create_task(stream())
        while len(arrivals) < 8:
            await asyncio.sleep(0.05)
        result = await first_token(page(2))
        await llm.abort("stream")
        await streaming
        gaps = [later - earlier for earlier, later in pairwise(arrivals)]
        print(f"stoker, beside a stream {result}; its largest gap {max(gaps):.2f} s, ", end="")
        print(f"the median {np.median(gaps):.2f} s", flush=True)
    if "stoker" in runs:
        print(f"stoker                  {await first_token(page(1))}", flush=True)
    llm.shutdown()


@torch.inference_mode()
def reference(folder: Path, dtype: str) -> None:
    config = transformers.AutoConfig.from_pretrained(folder)
    with transformers.initialization.no_init_weights():
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
    model.tie_weights()
    values = torch.randn(1 << 20, dtype=model.dtype) * 0.02
    for weight in model.parameters():  # far quicker than drawing them all
        for part in weight.view(-1).split(len(values)):
            part.copy_(values[: len(part)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pixels = Qwen2VLImageProcessorPil.from_pretrained(folder)

    def first_token(jpeg: bytes) -> str:
        began = time.perf_counter()
        inputs = pixels([Image.open(io.BytesIO(jpeg))], return_tensors="pt").to(model.dtype)
        count = int(inputs["image_grid_thw"].prod()) // 4
        ids = tokenizer(PROMPT.replace(NAMES[2], NAMES[2] * count), return_tensors="pt").input_ids
        kinds = (ids == config.image_token_id).int()
        model(ids, mm_token_type_ids=kinds, **inputs, logits_to_keep=1).logits.argmax()
        return f"{time.perf_counter() - began:6.1f} s for {ids.shape[1]} tokens"

    first_token(page(0, (256, 256)))
    print(f"transformers, {dtype:10}{first_token(page(1))}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choices = ["stream", "stoker", "float32", "bfloat16"]
    parser.add_argument("--runs", nargs="+", choices=choices, default=choices)
    parser.add_argument("--layers", type=int, help="of the tower, and of the decoder")
    parser.add_argument("--quantization", help="of stoker's decoder")
    args = parser.parse_args()
    torch.set_num_threads(machine.usable_cores())
    with tempfile.TemporaryDirectory() as name:
        write_configs(folder := Path(name), args.layers)
        if {"stoker", "stream"} & {*args.runs}:
            asyncio.run(stoker(folder, args.runs, args.quantization))
        for dtype in (each for each in args.runs if "float" in each):
            reference(folder, dtype)


if __name__ == "__main__":
    main()
