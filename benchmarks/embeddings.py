"""Embedding throughput against sentence-transformers and ONNX Runtime, on texts of mixed length.

All run in this process, in turns, on the same cores, and each is timed from texts to vectors.
stoker has its defaults. Each peer first tries its settings, and then races at the
fastest: batch size, threads, and for sentence-transformers the dtype. Both sort their texts by
length, so they pad little. ONNX Runtime runs torch's export, after its optimiser for transformers.

    pip install onnx onnxruntime
    python benchmarks/embeddings.py --model sentence-transformers/all-mpnet-base-v2
"""

import argparse
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import torch
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import SentenceTransformer

from stoker import LLM, machine

BATCH_SIZES = (1, 2, 4, 8, 16, 32)


def mixed_texts(count):
    """Runs of Python's own manual, from 4 to 160 words long, and as many short as long."""
    words, draw = " ".join(topics[name] for name in sorted(topics)).split(), random.Random(0)
    words = [word for word in words if any(map(str.isalpha, word))]
    starts = [draw.randrange(len(words) - 160) for _ in range(count)]
    return [" ".join(words[start : start + round(4 * 40 ** draw.random())]) for start in starts]


def stoker(model):
    llm = LLM(model)

    def run(texts):
        results = llm.embed(texts, use_tqdm=False, truncate_prompt_tokens=-1)
        return [each.outputs.embedding for each in results]

    return run


def sentence_transformers(model, dtype):
    peer = SentenceTransformer(model, device="cpu", model_kwargs={"dtype": dtype})

    def run(texts, size, threads):
        torch.set_num_threads(threads)
        return peer.encode(texts, batch_size=size)

    return peer, run


class Exported(torch.nn.Module):
    """A model's whole way from token ids to an embedding."""

    def __init__(self, peer):
        super().__init__()
        self.peer = peer

    def forward(self, input_ids, attention_mask):
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        return self.peer(features)["sentence_embedding"]


def onnx_runtime(peer, path):
    names, config = ["input_ids", "attention_mask"], peer[0].auto_model.config

    def tokenize(texts):
        return peer.tokenizer(texts, padding=True, truncation=True, return_tensors="np")

    if not path.exists():
        sample = tuple(torch.from_numpy(tokenize(["a", "b c d"])[name]) for name in names)
        axes = {name: {0: "batch", 1: "tokens"} for name in names}
        options = {"input_names": names, "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(Exported(peer).eval(), sample, path, dynamo=False, **options)
        fused = optimize_model(str(path), "bert", config.num_attention_heads, config.hidden_size)
        fused.save_model_to_file(str(path))
    sessions = {}

    def run(texts, size, threads):
        if threads not in sessions:
            sessions.clear()
            settings = onnxruntime.SessionOptions()
            settings.intra_op_num_threads = threads
            sessions[threads] = onnxruntime.InferenceSession(path, settings)
        order, vectors = np.argsort([-len(text) for text in texts]), []
        for start in range(0, len(texts), size):
            tokens = tokenize([texts[i] for i in order[start : start + size]])
            vectors += [*sessions[threads].run(None, {name: tokens[name] for name in names})[0]]
        return np.float32(vectors)[np.argsort(order)]

    return run


def timed(run, texts):
    """Texts a second, and their vectors at unit length."""
    run(texts[:1])
    time.sleep(0.2)  # so that the last engine's threads have stopped spinning
    began = time.perf_counter()
    vectors = run(texts)
    rate = len(texts) / (time.perf_counter() - began)
    return rate, np.float32(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


def fastest(name, runs, texts, sizes):
    """A peer's name and run at its best. `runs` are by dtype, with float32 first."""
    best = {"dtype": "float32", "size": sizes[0], "threads": machine.usable_cores()}

    def at(dtype, size, threads):
        label = f"{name}, {dtype}, batches of {size}, {threads} threads"
        return label, partial(runs[dtype], size=size, threads=threads)

    def rate(sample, settings):
        label, run = at(**settings)
        found, _ = timed(run, sample)
        print(f"{label}, on {len(sample)} texts: {found:.1f}", flush=True)
        return found

    # Padding depends on how many texts are sorted. Few show what the other two are worth.
    for key, choices, sample in (
        ("size", sizes, texts),
        ("threads", {best["threads"], max(best["threads"] // 2, 1)}, texts[: len(texts) // 8]),
        ("dtype", runs, texts[: len(texts) // 16 + 1]),
    ):
        if len(choices) > 1:
            best = max((best | {key: choice} for choice in choices), key=partial(rate, sample))
    return at(**best)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=BATCH_SIZES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--onnx", type=Path, help="keeps the export for the next run")
    args = parser.parse_args()

    texts, runs = mixed_texts(args.texts), {"stoker": stoker(args.model)}
    peer, exact = sentence_transformers(args.model, "float32")
    with tempfile.TemporaryDirectory() as folder:
        peers = {
            "sentence-transformers": {
                "float32": exact,
                "bfloat16": sentence_transformers(args.model, "bfloat16")[1],
            },
            "ONNX Runtime": {"float32": onnx_runtime(peer, args.onnx or Path(folder, "a.onnx"))},
        }
        runs.update(fastest(*each, texts, args.batch_sizes) for each in peers.items())
        rates, vectors = {name: [] for name in runs}, {}
        for _ in range(args.rounds):
            for name, run in runs.items():
                rate, vectors[name] = timed(run, texts)
                rates[name].append(rate)

    _, expected = timed(partial(exact, size=4, threads=machine.usable_cores()), texts)
    print("\n| Engine | Texts a second | Range | stoker's lead | Least cosine with float32 |")
    print("|---|---|---|---|---|")
    for name, each in rates.items():
        lead = statistics.median(np.divide(rates["stoker"], each))
        cosine = 1 - np.square(vectors[name] - expected, dtype=float).sum(1).max() / 2
        print(
            f"| {name} | {statistics.median(each):.1f} | {min(each):.1f} to {max(each):.1f} "
            f"| {lead:.2f} | {cosine:.7f} |"
        )


if __name__ == "__main__":
    main()
