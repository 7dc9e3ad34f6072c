"""The examples that the tests do not run, and why. All others are run."""

INSTALLS = "installs from a package index, as .ci/run and .ci/installs do"
MEASURES = "a benchmark, which takes minutes and a quiet machine"
OUTPUT = "a sample of output"

# By page, then by a piece of the example. A shell block counts as one example for each command.
UNRUN = {
    "README.md": {
        "python3 -m venv": INSTALLS,
        "pip install": INSTALLS,
        "bin/pytest": "runs these tests; .ci/run takes it from the README",
    },
    "docs/architecture.md": {"config.json ──": "a diagram"},
    "docs/batch.md": {'{"id": "batch_req_': OUTPUT},
    "docs/doctor.md": {"1 problem:": OUTPUT},
    "docs/gpu.md": {
        "pip install": INSTALLS,
        "stoker serve": "needs a GPU",
        "tests/gpu/run": "needs a GPU",
        "benchmarks/gpu.py": "needs a GPU",
    },
    "docs/installing.md": {"pip ": INSTALLS, "docker ": "needs Docker"},
    "docs/migration.md": {"benchmarks/clients.py": "installs lm-eval and guidellm"},
    "docs/parallelism.md": {"backend ray": "needs a cluster", "benchmarks/": MEASURES},
    "docs/performance.md": {
        "M=": "names the model of the benchmarks",
        "benchmarks/": MEASURES,
        "llama-perplexity": "needs llama.cpp",
    },
    "docs/server.md": {'{"error":': OUTPUT, "Tokens/s:": OUTPUT},
    "docs/speculation.md": {"benchmarks/": MEASURES},
}


def is_unrun(example):
    return any(piece in example.text for piece in UNRUN.get(example.page, {}))
