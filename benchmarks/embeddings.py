"""Embedding throughput against sentence-transformers, on texts of mixed length.

Both run in this process, in turns, on the same cores, and each is timed from texts to vectors.
sentence-transformers runs in float32, its default, and in bfloat16, at two batch sizes; the ratio
is to the fastest of those. It sorts its texts by length, so it pads little.

    python benchmarks/embeddings.py
"""

import argparse
import random
import statistics
import time
from pydoc_data.topics import topics

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from stoker import LLM, machine


def mixed_texts(count):
    """Runs of Python's own manual, from 4 to 160 words long, and as many short as long."""
    words, draw = " ".join(topics[name] for name in sorted(topics)).split(), random.Random(0)
    words = [word for word in words if any(map(str.isalpha, word))]
    starts = [draw.randrange(len(words) - 160) for _ in range(count)]
    return [" ".join(words[start : start + round(4 * 40 ** draw.random())]) for start in starts]


def contenders(model, threads):
    torch.set_num_threads(threads)
    llm = LLM(model, threads=threads)

    def stoker(texts):
        results = llm.embed(texts, use_tqdm=False, truncate_prompt_tokens=-1)
        return [each.outputs.embedding for each in results]

    def reference(dtype, size):
        peer = SentenceTransformer(model, device="cpu", model_kwargs={"dtype": dtype})
        return lambda texts: peer.encode(texts, batch_size=size)

    return {"stoker": stoker} | {
        f"sentence-transformers, {dtype}, batches of {size}": reference(dtype, size)
        for dtype in ("float32", "bfloat16")
        for size in (32, 8)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=machine.usable_cores())
    args = parser.parse_args()

    texts, runs = mixed_texts(args.texts), contenders(args.model, args.threads)
    rates, vectors = {name: [] for name in runs}, {}
    for run in runs.values():
        run(texts[:32])
    for _ in range(args.rounds):
        for name, run in runs.items():
            began = time.perf_counter()
            result = run(texts)
            rates[name].append(len(texts) / (time.perf_counter() - began))
            vectors[name] = np.float32(result) / np.linalg.norm(result, axis=1, keepdims=True)

    medians = {name: statistics.median(each) for name, each in rates.items()}
    ours, exact, *_ = runs
    print("| Engine | Texts a second | Range | Least cosine with float32 |\n|---|---|---|---|")
    for name, each in rates.items():
        cosine = (vectors[name] * vectors[exact]).sum(1).min()
        print(
            f"| {name} | {medians[name]:.0f} | {min(each):.0f} to {max(each):.0f} | {cosine:.5f} |"
        )
    rate = medians.pop(ours)
    print(f"\n{rate / medians[exact]:.2f} times the default, and", end=" ")
    print(f"{rate / max(medians.values()):.2f} times the fastest.")


if __name__ == "__main__":
    main()
