"""Says what a model will take on a device, and puts it there."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from stoker import machine
from stoker.backends.base import Link
from stoker.backends.torch import program
from stoker.backends.torch.binder import Binder
from stoker.backends.torch.cuda_graphs import CudaGraphs, bucket_sizes
from stoker.backends.torch.extras import ExtraBuffer
from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.inputs import InputBuffer
from stoker.backends.torch.kernel_set import KernelSet
from stoker.backends.torch.model_memory import ModelMemory
from stoker.backends.torch.runner import TorchRunner
from stoker.backends.torch.sampler_inputs import SamplerBuffer
from stoker.backends.torch.triton import MODULES
from stoker.backends.torch.weights import DeviceWeights, expanded_bytes, weight_bytes
from stoker.checkpoint.quantized import with_exact_inputs
from stoker.checkpoint.tensors import FLOAT_BYTES
from stoker.contracts.batch import TAP, Sampling, Span
from stoker.contracts.runner import Runner
from stoker.errors import EngineError, StartError
from stoker.graph.cache_layout import lay_out_pages, with_states
from stoker.graph.heads import split_programs
from stoker.graph.spec import ModelSpec
from stoker.weights.source import Progress, WeightSource

OLDEST_WITH_FP8 = 8, 9  # the compute capability of the first tensor cores for it
LARGE_GPU_BYTES = 60 << 30
LOGIT_BYTES = 16  # as they come, and in float32 under a soft cap and twice in the sampler
SCRATCH_BYTES = 512 << 20  # for the chunks of logprobs and plain ops, split attention, and cuBLAS


@dataclass(frozen=True)
class Buckets:
    """The sizes that steps are padded to, as the user asked for them."""

    sizes: Sequence[int] | None = None  # empty for no padding and no graphs
    largest: int | None = None
    ahead: bool = False  # all graphs are captured at the start and on waking


class TorchBackend:
    """The `Backend` for one torch device."""

    selects_queries = False

    def __init__(
        self,
        hardware: Hardware,
        kernels: KernelSet,
        buckets: Buckets,
        *,
        async_scheduling: bool,
        threads: int | None = None,
        fp8_inputs: bool = False,  # for the matrices that ask for them, if the GPU multiplies those
    ) -> None:
        self.threads = threads  # that load the weights
        self.hardware, self.kernels, self.buckets = hardware, kernels, buckets
        self.device, self.num_gpus = hardware.device, hardware.num_gpus
        self.async_scheduling = async_scheduling
        self.drafts_by_default = False
        self.step_tokens = 512
        if self.num_gpus:
            self.step_tokens = 8192 if self.memory().total >= LARGE_GPU_BYTES else 2048
        source = f"plain PyTorch {torch.__version__}"
        if kernels.plain < MODULES.keys():
            source = "batch-invariant Triton kernels" if kernels.invariant else "Triton kernels"
            if kernels.plain:
                source += f" (but for {', '.join(sorted(kernels.plain))})"
        graphs = f", with{'out' * (not kernels.can_capture)} CUDA graphs" if self.num_gpus else ""
        self.description = f"{source} on {hardware.name}{graphs}"
        has_cores = (hardware.compute_capability or (0, 0)) >= OLDEST_WITH_FP8
        self._fp8_inputs = fp8_inputs and has_cores and not kernels.invariant
        if self._fp8_inputs:
            self.description += ", and with FP8 activations as the checkpoint asks"
        if hardware.threads:
            self.description += f", {hardware.threads} threads"

    def memory(self) -> machine.Memory:
        return self.hardware.memory()

    def compile(self, spec: ModelSpec) -> TorchExecutable:
        codes = {form.codes for form in spec.quantizations.values()}
        if self.device.type == "mps" and ("e4m3" in codes or spec.cache_dtype not in FLOAT_BYTES):
            raise StartError("PyTorch has no fp8 on Apple's GPU: use --device cpu.")
        if "e4m3" in codes and not self._fp8_inputs:
            spec = replace(spec, quantizations=with_exact_inputs(spec.quantizations))
        return TorchExecutable(spec, self)


class TorchExecutable:
    """The `Executable` of a graph on that device."""

    def __init__(self, spec: ModelSpec, backend: TorchBackend) -> None:
        self._spec, self._kernels, self._hardware = spec, backend.kernels, backend.hardware
        self._threads, self._programs = backend.threads, _programs(spec)
        self._sizes = bucket_sizes(spec.limits, backend.buckets.sizes, backend.buckets.largest)
        self._ahead = backend.buckets.ahead
        pages = lay_out_pages(spec.graph, spec.page_bytes_of)
        self.pages = with_states(pages, spec.graph)
        self.weight_bytes, self.offloadable_bytes, self.gap_bytes = weight_bytes(spec), 0, 0
        self.plain_bits = 8 * FLOAT_BYTES[spec.dtype]

        estimates = (self._workspace_bytes(*each) for each in self._programs)
        self.workspace_bytes = sum(estimates) + min(SCRATCH_BYTES, 8 * self.weight_bytes)
        self.workspace_bytes += InputBuffer.num_bytes(spec.limits, self.pages)

    def _workspace_bytes(self, spec: ModelSpec, instructions: list[program.Instruction]) -> int:
        """An estimate. Values are counted in float32, which leaves room for fragments."""
        limits, logits = spec.limits, spec.graph.logits
        head = program.split_head(spec.graph, instructions)[1]
        kept = [*spec.graph.returned.values(), *(program.reads(head[0]) if head else ())]
        return (
            sum(_step_bytes(spec, instructions, limits.max_tokens))
            + expanded_bytes(spec, limits.max_tokens)
            + self._pool_bytes(spec, instructions)
            + 4 * sum(self._sizes) * sum(node.width for node in kept)  # two graphs' results each
            + ExtraBuffer.num_bytes(spec)
            + (SamplerBuffer.num_bytes(limits, logits.width) if logits else 0)
        )

    def _pool_bytes(self, spec: ModelSpec, instructions: list[program.Instruction]) -> int:
        rows = max(self._sizes, default=0)
        return max(_step_bytes(spec, instructions, rows)) + expanded_bytes(spec, rows)

    def load(
        self,
        source: WeightSource,
        num_pages: int,
        progress: Progress,
        cache: object = None,
        link: Link | None = None,
        num_slots: int = 0,
    ) -> TorchRunner:
        try:
            with self._hardware.running():
                runner = self._load(source, num_pages, num_slots, progress, link)
            if self._hardware.num_gpus:
                runner.capture_ahead()
                for each in filter(None, [runner, runner.head]):
                    self._warm_up(each)
        except torch.OutOfMemoryError as error:
            raise StartError(
                f"{self._hardware.name} ran out of memory while the model was loading: see whether "
                "another program has taken some meanwhile, or lower --gpu-memory-utilization."
            ) from error
        except EngineError as error:
            raise StartError(str(error)) from error
        return runner

    def _load(
        self,
        source: WeightSource,
        num_pages: int,
        num_slots: int,
        progress: Progress,
        link: Link | None,
    ) -> TorchRunner:
        spec, hardware, kernels = self._spec, self._hardware, self._kernels
        pool, states = (
            torch.empty(shape, dtype=torch.uint8, device=hardware.device)
            for shape in ((num_pages, self.pages.page_bytes), (num_slots, self.pages.slot_bytes))
        )
        weights = DeviceWeights(spec, hardware)
        bind = partial(Binder, link=link, pool=pool, states=states)
        bound = [
            (own, instructions, bind(own, kernels, weights, self.pages).bind(instructions))
            for own, instructions in self._programs
        ]
        weights.load(source, progress, self._threads)
        hardware.trim()
        memory, runner = ModelMemory(spec, hardware, weights, [pool, states]), None
        inputs = InputBuffer(hardware, spec.limits, self.pages)
        for own, instructions, calls in reversed(bound):  # the model's runner holds the head's
            size = self._pool_bytes(own, instructions)
            graphs = CudaGraphs(
                self._sizes, spec.limits, hardware, kernels, ahead=self._ahead, pool_bytes=size
            )
            runner = TorchRunner(own, hardware, kernels, calls, inputs, graphs, memory, runner)
        assert runner is not None
        return runner

    def _warm_up(self, runner: Runner) -> None:
        """One token, so that a model which cannot run says so now, and not to its first request."""
        tables = [array("i", [0]) for _ in self.pages.groups]
        writes = [(1, 0)] if self.pages.slot_offsets else []
        runner.submit([Span(array("i", [0]), 1, 0, 1, 0, tables, Sampling(), state_writes=writes)])
        runner.collect()


def _step_bytes(
    spec: ModelSpec, instructions: list[program.Instruction], rows: int
) -> tuple[int, int]:
    """What the body and the head hold while they run."""
    body = program.split_head(spec.graph, instructions)[0]
    returned = {name: node.width for name, node in spec.graph.returned.items()}
    width = program.peak_width(body) + returned.pop(TAP, 0)
    num_outputs = sum(returned.values()) + (spec.graph.logits.width if spec.graph.logits else 0)
    return 4 * rows * width, LOGIT_BYTES * min(rows, spec.limits.max_outputs) * num_outputs


def _programs(spec: ModelSpec) -> list[tuple[ModelSpec, list[program.Instruction]]]:
    """The model's spec and instructions, and then those of its draft head, if it has one."""
    instructions, (model, head) = program.lower(spec), split_programs(spec.graph)
    if head is None:
        return [(spec, instructions)]
    of_model = set(model.nodes)
    own = [each for each in instructions if program.writes(each)[0] in of_model]
    others = [each for each in instructions if program.writes(each)[0] not in of_model]
    return [(replace(spec, graph=model), own), (replace(spec, graph=head), others)]


def plain_cpu_backend(threads: int | None) -> TorchBackend:
    """Plain torch on the CPU, which needs no self-test."""
    hardware = Hardware(torch.device("cpu"), threads or machine.usable_cores())
    kernels = KernelSet(triton=False, graphs=False)
    return TorchBackend(hardware, kernels, Buckets(()), async_scheduling=False, threads=threads)
