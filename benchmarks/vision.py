"""SmolVLM's time to first token, beside transformers'.

    python benchmarks/vision.py [--rounds 3] [--no-splitting]

Each is timed from the bytes of a JPEG to the first token, with the processor's default settings.
They take turns in one process on the same cores, and each round has a new picture, so no cache
helps. transformers runs in both types, with SDPA, and is judged by the faster in each round.
"""

from __future__ import annotations

import argparse
import base64
import io
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from stoker import LLM, SamplingParams, machine

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "What is in this picture?"}

# From a JPEG and whether to split it into tiles, to the length of the prompt.
Engine = Callable[[bytes, bool], int]


def photo(seed: int) -> bytes:
    blotches = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blotches).resize((1024, 768), Image.Resampling.BICUBIC).save(file, "JPEG")
    return file.getvalue()


def stoker() -> Engine:
    llm = LLM(MODEL, dtype="bfloat16")

    def run(jpeg: bytes, splits: bool) -> int:
        url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, QUESTION]
        [result] = llm.chat(
            [{"role": "user", "content": content}],
            SamplingParams(temperature=0, max_tokens=1),
            use_tqdm=False,
            mm_processor_kwargs={"do_image_splitting": splits},
        )
        return len(result.prompt_token_ids)

    return run


def reference(dtype: torch.dtype) -> Engine:
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    pixels = Idefics3ImageProcessorPil.from_pretrained(MODEL)
    processor = transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=64)
    messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]

    def run(jpeg: bytes, splits: bool) -> int:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        picture = Image.open(io.BytesIO(jpeg))
        inputs = processor([picture], text, do_image_splitting=splits, return_tensors="pt")
        model.generate(**inputs.to(dtype), max_new_tokens=1, do_sample=False)
        return int(inputs["input_ids"].shape[1])

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-splitting", action="store_true", help="one tile, rather than 13")
    args = parser.parse_args()
    torch.set_num_threads(machine.usable_cores())
    engines = {
        "stoker, bfloat16": stoker(),
        "transformers, bfloat16": reference(torch.bfloat16),
        "transformers, float32": reference(torch.float32),
    }
    for run in engines.values():
        run(photo(0), False)

    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for number in range(1, args.rounds + 1):
        jpeg, lengths = photo(number), set()
        for name, run in engines.items():
            began = time.perf_counter()
            lengths.add(run(jpeg, not args.no_splitting))
            seconds[name].append(time.perf_counter() - began)
        [length] = lengths  # all have read the same prompt

    print(f"Seconds to the first token after a prompt of {length}, median and range:")
    for name, times in seconds.items():
        print(f"  {name:24}{median(times):6.2f}  ({min(times):.2f} to {max(times):.2f})")
    ours, *theirs = seconds.values()
    shares = [own / min(others) for own, *others in zip(ours, *theirs, strict=True)]
    print(f"stoker takes {median(shares):.2f} of the time of transformers at its best.")


if __name__ == "__main__":
    main()
