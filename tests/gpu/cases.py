"""The models, formats and steps that are run at their real sizes."""

from typing import NamedTuple

from stoker.backends.torch.backend import Buckets, TorchBackend
from stoker.backends.torch.kernel_set import KernelSet
from stoker.backends.torch.triton import MODULES
from stoker.checkpoint.config import Config
from stoker.checkpoint.quantized import INT4, Quantization
from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import StepLimits
from stoker.graph.roles import matrix_roles
from stoker.graph.select import select_outputs
from stoker.graph.spec import ModelSpec
from stoker.models import build_graph
from stoker.weights.dummy import DummySource
from tests.gpu.published import MODELS
from tests.gpu.steps import Alike, batches, pages_of, run
from tests.triton_kernels.formats import FORMATS

FORMS = FORMATS | {"w4a16": Quantization("4bit", 32, "bfloat16", INT4)}
LIMITS = StepLimits(8192, 256, 256, 40_960)
# Each also computes its sequences' earlier tokens, in steps of up to 8,192.
STEPS = [[Alike(1, 8191)], [Alike(1, 32)], [Alike(7, 77)], [Alike(16, 300)], [Alike(64, 127)]]
STEPS += [[Alike(24, 5)], [Alike(256, 3)], [Alike(1, 2047, 130)]]
# For attention alone: a long context among short ones, drafts, and a prompt beside a decoder.
RAGGED = [[Alike(1, 32_767), Alike(70, 50), Alike(3, 500, 4), Alike(1, 3000, 20)]]


class Case(NamedTuple):
    model: str
    form: str = "dense"
    dtype: str = "bfloat16"
    cache_dtype: str | None = None
    invariant: bool = False


CASES = [
    *(Case(name) for name in MODELS if "gpt-oss" not in name),
    *(Case("Llama-3.1-8B", name) for name in FORMATS if name != "dense"),
    *(
        Case("Qwen3.5-35B-A3B", name)
        for name in ("fp8-blocks", "w8a8-blocks", "nvfp4", "q4_k", "q6_k")
    ),
    Case("Llama-3.1-8B", "awq", dtype="float16"),
    Case("Llama-3.1-8B", cache_dtype="float8_e4m3fn"),
    Case("Llama-3.1-8B", invariant=True),
    Case("Qwen3-30B-A3B", invariant=True),
    Case("gpt-oss-20b", "mxfp4"),
    Case("gpt-oss-120b", "mxfp4"),
    *(Case("Nemotron-3-Nano", name) for name in ("w8a8", "nvfp4", "q5_0")),
    *(Case("Nemotron-3-Ultra", name) for name in ("w8a8", "nvfp4")),
    *(Case("DeepSeek-V3", name) for name in ("w8a8-blocks", "w4a16")),
    *(
        Case(name, form)
        for name in ("DeepSeek-V3.2", "GLM-5.2")
        for form in ("w8a8-blocks", "nvfp4")
    ),
    *(
        Case(name, form)
        for name in ("DeepSeek-V4-Flash", "DeepSeek-V4-Pro")
        for form in ("w8a8-blocks", "mxfp4", "nvfp4")
    ),
    *(Case(name, "nvfp4") for name in ("gemma-4-26B-A4B", "gemma-4-31B")),
]


def load_case(case, config, steps, gpu, launcher):
    """A runner with room for these steps, and its cache. `launcher` gives each op by its name."""
    graph = select_outputs(build_graph(Config(config)))
    matrices = [weight for weight, role in matrix_roles(graph).items() if role != "router"]
    forms = dict.fromkeys(matrices if FORMS[case.form] else [], FORMS[case.form])
    spec = ModelSpec(graph, case.dtype, LIMITS, "raw_logprobs", forms, case.cache_dtype)
    kernels = KernelSet(triton=False, graphs=False, invariant=case.invariant)
    vars(kernels).update({name: launcher(name) for name in MODULES})
    backend = TorchBackend(gpu, kernels, Buckets(()), async_scheduling=False, fp8_inputs=True)
    executable = backend.compile(spec)
    groups, sequences = executable.pages.groups, max(sum(x.count for x in step) for step in steps)
    slots = 2 * sequences if executable.pages.slot_bytes else 0
    cache = CacheLayout(len(groups) * max(map(pages_of, steps)), groups, slots)
    source = DummySource(graph, forms, seed=0)
    return executable.load(source, cache.num_pages, lambda count: None, num_slots=slots), cache


def run_case(case, config, steps, gpu, launcher):
    runner, cache = load_case(case, config, steps, gpu, launcher)
    for step in steps:
        samples = run(runner, batches(step, cache, LIMITS, config["vocab_size"]))
        assert len(samples) == sum(each.count for each in step)
    runner.close()


def steps_of(case):
    return STEPS + RAGGED * (case.form in ("dense", "mxfp4"))
