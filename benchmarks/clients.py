"""Checks that lm-eval and guidellm work against the server.

    python benchmarks/clients.py [MODEL] [--only lm-eval|guidellm]

lm-eval does two small tasks, once through the server and once with transformers, both in float32.
Log-likelihoods and generated texts must agree. Then guidellm must complete a short run. The first
call installs them, 1.5 GB with PyTorch's CPU build, into an environment of their own.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from serving import serving

PACKAGES = ["torch==2.13.0", "lm-eval[api,hf]==0.4.13", "guidellm==0.8.1"]
TOLERANCE = 1e-3  # in nats, for a whole continuation
REQUESTS, OUTPUT_TOKENS = 6, 8

# The right answer comes first. Some take several tokens, or tokens that are parts of a character.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Lyon", "Reykjavík"],
    "Which planet is closest to the sun?": ["Mercury", "Jupiter", "the far side of the moon"],
    "What do bees make?": ["Honey", "Milk", "Steam engines 🚂"],
    "How many legs has a spider?": ["Eight", "Six", "1,024"],
    "What is the largest city of Japan?": ["Tokyo", "京都", "São Paulo"],
    "What does a boiler turn water into?": ["Steam", "Ice", "Coal,\nand then ash"],
}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


class Tools:
    """Runs the clients' programs, which leave their files in `scratch`."""

    def __init__(self, environment: Path, scratch: Path) -> None:
        self.scratch = scratch
        self._programs = environment.resolve() / "bin"
        if not (self._programs / "pip").exists():
            venv.create(environment, with_pip=True)
        self.run("pip", "install", *PACKAGES)

    def run(self, program: str, *words: str) -> None:
        print(f"Running {program} {' '.join(words[:2])} ...", file=sys.stderr)
        done = subprocess.run(
            [self._programs / program, *words],
            cwd=self.scratch,
            env=os.environ | {"HF_DATASETS_CACHE": str(self.scratch), "HF_DATASETS_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{done.stdout}\n{program} failed.")


def evaluate(tools: Tools, kind: str, settings: str) -> tuple[list, list[str]]:
    """Each choice's log-likelihood and whether it is the greedy one, and the generated texts."""
    tools.run(
        "lm_eval",
        *("--model", kind, "--model_args", settings, "--device", "cpu", "--batch_size", "4"),
        *("--include_path", ".", "--tasks", ",".join(TASKS)),
        *("--log_samples", "--output_path", kind),
    )

    def responses(task: str) -> list:
        [log] = (tools.scratch / kind).rglob(f"samples_{task}_*.jsonl")
        samples = sorted(map(json.loads, log.read_bytes().splitlines()), key=lambda s: s["doc_id"])
        return [response for sample in samples for [response] in sample["resps"]]

    return responses("choose"), responses("write")


def check_lm_eval(tools: Tools, model: str, url: str) -> bool:
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS.items()]
    (tools.scratch / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, fields in TASKS.items():
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
            "test_split": "test",
            "doc_to_text": "Question: {{question}}\nAnswer:",
        }
        (tools.scratch / f"{name}.yaml").write_text(json.dumps(task | fields))

    served = f"model={model},base_url={url}/v1/completions,tokenizer_backend=huggingface"
    scores, texts = evaluate(tools, "local-completions", f"{served},num_concurrent=2")
    true_scores, true_texts = evaluate(tools, "hf", f"pretrained={model},dtype=float32")
    pairs = list(zip(scores, true_scores, strict=True))
    gap = max(abs(float(ours[0]) - float(theirs[0])) for ours, theirs in pairs)
    same_flags = sum(ours[1] == theirs[1] for ours, theirs in pairs)
    same_texts = sum(ours == theirs for ours, theirs in zip(texts, true_texts, strict=True))
    print(
        f"lm-eval: {len(pairs)} log-likelihoods are within {gap:.1e} of transformers' "
        f"(at most {TOLERANCE:.0e}); {same_flags} of their greedy flags "
        f"and {same_texts} of {len(texts)} generated texts are equal."
    )
    return gap <= TOLERANCE and same_flags == len(pairs) and same_texts == len(texts)


def check_guidellm(tools: Tools, model: str, url: str) -> bool:
    tools.run(
        "guidellm",
        "run",
        *("--backend", f"kind=openai_http,target={url}"),
        *("--profile", "kind=concurrent,streams=2"),
        *("--constraint", f"kind=max_requests,count={REQUESTS}"),
        *("--data", f"kind=synthetic_text,prompt_tokens=32,output_tokens={OUTPUT_TOKENS}"),
        *("--tokenizer", f"kind=huggingface_auto,model={model}"),
        *("--output", "kind=json,path=guidellm.json"),
    )
    [run] = json.loads((tools.scratch / "guidellm.json").read_bytes())["benchmarks"]
    lengths = [request["output_tokens"] for request in run["requests"]["successful"]]
    print(f"guidellm: {len(lengths)} of {REQUESTS} requests succeeded, with {sum(lengths)} tokens.")
    return lengths == [OUTPUT_TOKENS] * REQUESTS


CHECKS = {"lm-eval": check_lm_eval, "guidellm": check_guidellm}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--venv", type=Path, default=Path(__file__).parents[1] / ".clients_cache")
    args = parser.parse_args()
    model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model

    with tempfile.TemporaryDirectory() as scratch:
        tools = Tools(args.venv, Path(scratch))
        with serving("-m", "stoker", "serve", model, "--dtype", "float32") as (_, url):
            failed = [name for name in args.only if not CHECKS[name](tools, model, url)]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
