"""Dummy-weight models on a GPU, beside transformers, and beside vLLM where it is installed.

    python benchmarks/gpu.py [KEYWORD=VALUE ...] [--models Llama-3.2-1B] [--engines stoker]

It runs offline, from a checkout. Each engine gets a process of its own and the same random prompts,
and draws greedily with no detokenizing. stoker and vLLM are started once beforehand, so that their
first token is timed with warm compile caches. transformers holds gpt-oss in bfloat16, not MXFP4.
With --toy the models and the work are tiny: that shows only that this script runs.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "src"), str(ROOT)]

MODELS = ["Qwen3-0.6B", "Llama-3.2-1B", "gpt-oss-20b"]
# Sequences, and the prompt and output tokens of each.
WORKLOADS = {"decode": (1, 1, 256), "prefill": (1, 2048, 1), "batch": (256, 128, 128)}
TOY_WORKLOADS = {"decode": (1, 1, 4), "prefill": (1, 32, 1), "batch": (4, 8, 4)}
TOY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 300}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": None}
TOY |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
COLUMNS = {
    "first_token": ("first token, s", "{:.1f}"),
    "decode": ("decode, tokens/s", "{:,.0f}"),
    "bandwidth": ("of bandwidth", "{:.0%}"),
    "prefill": ("prefill, tokens/s", "{:,.0f}"),
    "batch": ("batch, tokens/s", "{:,.0f}"),
}
ANSWER = "figures:"


def start_like_vllm(engine, folder, settings):
    module = __import__(engine)
    usual = {
        "load_format": "dummy",
        "dtype": "bfloat16",
        "max_model_len": 4096,
        "max_num_seqs": 256,
    }
    llm = module.LLM(folder, **usual | settings)

    def generate(prompts, count):
        params = module.SamplingParams(
            temperature=0, max_tokens=count, ignore_eos=True, detokenize=False
        )
        results = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return llm, generate


def start_transformers(folder):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None

    def generate(prompts, count):
        ids = torch.tensor(prompts, device=model.device)
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
        return model.generate(ids, max_new_tokens=count, **options)[:, ids.shape[1] :].tolist()

    return model, generate


def measure(engine, folder, settings, workloads, rounds, launched_at):
    """In the child."""
    if engine == "transformers":
        llm, generate = start_transformers(folder)
    else:
        llm, generate = start_like_vllm(engine, folder, settings if engine == "stoker" else {})
    rng = random.Random(0)

    def rate(sequences, prompt_tokens, output_tokens):
        prompts = [rng.choices(range(3, 250), k=prompt_tokens) for _ in range(sequences)]
        began = time.perf_counter()
        outputs = generate(prompts, output_tokens)
        seconds = time.perf_counter() - began
        assert [len(output) for output in outputs] == [output_tokens] * sequences
        return sequences * (output_tokens if output_tokens > 1 else prompt_tokens) / seconds

    rate(1, 32, 1)
    figures = {"first_token": time.time() - launched_at}
    for name, workload in workloads.items():
        rate(*workload)  # compiles and captures what this work needs
        figures[name] = statistics.median(rate(*workload) for _ in range(rounds))
    if engine == "stoker" and workloads:
        from stoker.cli.bench.local import ceilings_for

        planned = llm._model.plan
        figures["kernels"] = planned.decoder.kernels
        if ceilings := ceilings_for(llm._model.info.args, planned):
            read = figures["decode"] * planned.decoder.weight_bytes_per_token
            figures["bandwidth"] = read / ceilings.bytes_per_second
    print(f"\n{ANSWER}{json.dumps(figures)}", flush=True)


def in_child(*task):
    """The figures, or the last words of an engine that gave none."""
    command = [sys.executable, __file__, "--child", json.dumps([*task, time.time()])]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    child = subprocess.run(command, capture_output=True, text=True, env=environment)
    if ANSWER not in child.stdout:
        return {"failure": " ".join(child.stderr.strip().splitlines()[-1:]) or "no answer"}
    return json.loads(child.stdout.rpartition(ANSWER)[2].partition("\n")[0])


def write_model(name, folder, toy):
    from tests.text.vocabularies import byte_level

    config = json.loads((ROOT / f"tests/models/configs/{name}.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | TOY if toy else config))
    byte_level(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    engines = ["stoker", "transformers", "vllm"]
    parser.add_argument("settings", nargs="*", metavar="KEYWORD=VALUE", help="of stoker's LLM")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return measure(*json.loads(args.child))
    settings = {} if args.toy else {"device": "cuda", "strict": True}
    settings |= dict(each.split("=", 1) for each in args.settings)
    workloads, notes, failed = TOY_WORKLOADS if args.toy else WORKLOADS, {}, False

    print(f"{'':28}" + "".join(f"{title:>19}" for title, _ in COLUMNS.values()))
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            write_model(name, Path(folder), args.toy)
            for engine in args.engines:
                if not find_spec(engine):
                    notes[f"{engine} is not installed."] = None
                    continue
                if engine != "transformers":
                    in_child(engine, folder, settings, {}, 0)
                figures = in_child(engine, folder, settings, workloads, args.rounds)
                cells = [
                    form.format(figures[key]) if key in figures else ""
                    for key, (_, form) in COLUMNS.items()
                ]
                row = figures.get("failure") or "".join(f"{cell:>19}" for cell in cells)
                print(f"{name:14}{engine:14}{row}", flush=True)
                failed |= "failure" in figures
                if "kernels" in figures:
                    notes[f"stoker ran on: {figures['kernels']}."] = None
    print(*notes, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
