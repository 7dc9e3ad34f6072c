"""The shares of memory bandwidth and of FLOP/s that decode and prefill reach.

    python benchmarks/shares.py HuggingFaceTB/SmolLM2-360M-Instruct quantization=int4 isa=avx2

Each round measures the ceilings and then the model, so that both meet the same neighbours. A
ceiling is the median of many short runs, as the model's rate is a mean over many steps. Prefill
counts the arithmetic of attention and of recurrences beside that of the matrices, and its ceiling
has each product run at the peak of its own instructions.
"""

import argparse
import random
import statistics
import time

from serving import NO_DRAFTS

from stoker import LLM, SamplingParams
from stoker.backends.cpu.ceilings import measure_ceilings
from stoker.graph.costs import prompt_flops_by_form


def seconds(llm, prompt_tokens, output_tokens):
    prompt = {"prompt_token_ids": random.choices(range(1000, 30000), k=prompt_tokens)}
    params = SamplingParams(temperature=0, max_tokens=output_tokens, ignore_eos=True)
    began = time.perf_counter()
    llm.generate(prompt, params, use_tqdm=False)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("settings", nargs="*", metavar="KEYWORD=VALUE", help="of LLM")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--output-tokens", type=int, default=64)
    args = parser.parse_args()
    settings = dict(each.split("=") for each in args.settings)
    llm = LLM(args.model, max_model_len=2048, speculative_config=NO_DRAFTS, **settings)
    planned, engine = llm._model.plan, llm._model.info.args
    flops = prompt_flops_by_form(planned.decoder.spec, args.prompt_tokens)
    flops_per_token = flops.total() / args.prompt_tokens
    seconds(llm, 8, 4)

    rounds = []
    for _ in range(args.rounds):
        ceilings = measure_ceilings(
            engine.isa, planned.dtype, engine.threads, flops, statistics.median
        )
        decode = args.output_tokens / seconds(llm, 1, args.output_tokens)
        prefill = args.prompt_tokens / seconds(llm, args.prompt_tokens, 1)
        read = decode * planned.decoder.weight_bytes_per_token / ceilings.bytes_per_second
        multiplied = prefill * flops_per_token / ceilings.flops_per_second
        rounds.append((decode, read, ceilings[0] / 1e9, prefill, multiplied, ceilings[1] / 1e9))
    report = "decode {:.1f} tokens/s, {:.0%} of {:.0f} GB/s; "
    report += "prefill {:.0f} tokens/s, {:.0%} of {:.0f} GFLOP/s"
    print(report.format(*map(statistics.median, zip(*rounds, strict=True))))


if __name__ == "__main__":
    main()
