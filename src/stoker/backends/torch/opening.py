"""From the settings to a backend that is known to work. Torch is imported only once it is."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from stoker.backends.torch.selftest import suite
from stoker.backends.torch.selftest.child import Outcome, failure
from stoker.backends.torch.triton import kernels_to_try
from stoker.checkpoint.quantized import Quantization, with_exact_inputs
from stoker.config.engine import EngineArgs
from stoker.graph.ops import Graph, Linear, Weight

if TYPE_CHECKING:
    from stoker.backends.torch.backend import TorchBackend
    from stoker.backends.torch.hardware import Hardware

log = logging.getLogger("stoker")


def open_device(
    args: EngineArgs,
    setup: suite.Setup,
    graphs: Iterable[Graph],
    quantizations: Iterable[Mapping[Weight, Quantization]] = (),
    *,
    plans_only: bool = False,
) -> TorchBackend | Outcome:
    """A backend that has passed its self-test, or why torch cannot use it.

    The test covers the ops of these graphs, and the forms that each one's matrices have. With
    `plans_only`, other processes will run the model, and a GPU may admit only one.
    """

    def open_hardware() -> Hardware:
        from stoker.backends.torch import hardware

        return hardware.open_hardware(setup.device)

    triton = args.backend == "triton" or (args.backend == "auto" and setup.device != "mps")
    pads = triton and not args.enforce_eager
    checks, graphs, quantizations = ["torch"], list(graphs), list(quantizations)
    asks = any(form.rounds_inputs for forms in quantizations for form in forms.values())
    fp8_inputs = asks and triton and args.fp8_activations and setup.dtype != "float32"
    if asks and not fp8_inputs:
        quantizations = list(map(with_exact_inputs, quantizations))
    if triton:
        checks += ["triton", *kernels_to_try(graphs), *_form_checks(graphs, quantizations)]
    checks += ["graphs"] if pads else []
    outcomes = suite.run(setup, checks, lambda: open_hardware().identity)
    failures = dict(_failure(*each) for each in outcomes.items() if each[1].status != "works")
    if "torch" in failures:
        return failures["torch"]
    try:
        hardware = open_hardware()
        if plans_only and hardware.num_gpus:
            hardware.known_memory = suite.memory_of(setup)
        hardware.memory()  # the first call that needs room on the GPU
    except (ImportError, OSError, RuntimeError) as error:
        return failure(error)

    from stoker.backends.torch.backend import Buckets, TorchBackend
    from stoker.backends.torch.kernel_set import KernelSet

    if args.isa != "auto":
        log.warning("--isa has no effect: the model does not run on the CPU kernels.")
    if setup.invariant and not triton:
        log.warning("--batch-invariant has no effect: it needs the Triton kernels.")
    invariant = setup.invariant and triton
    kernels = KernelSet(triton=triton, graphs=pads, invariant=invariant, strict=args.strict)
    kernels.give_up(failures)
    sizes = args.cudagraph_capture_sizes if pads else ()
    buckets = Buckets(sizes, args.max_cudagraph_capture_size, args.cudagraph_capture_at_start)
    return TorchBackend(
        hardware,
        kernels,
        buckets,
        async_scheduling=args.async_scheduling,
        threads=args.threads,
        fp8_inputs=fp8_inputs,
    )


def _form_checks(
    graphs: Iterable[Graph], quantizations: Iterable[Mapping[Weight, Quantization]]
) -> list[str]:
    products = {
        ("routed_linear" if node.route else "linear", forms[node.weight])
        for graph, forms in zip(graphs, quantizations, strict=False)
        for node in graph.of_type(Linear)
        if node.weight in forms
    }
    return sorted(suite.form_check(*product) for product in products)


def _failure(check: str, outcome: Outcome) -> tuple[str, Outcome]:
    """A product that fails in one form is not trusted with any."""
    name, form = suite.subject_of(check)
    if form is None:
        return name, outcome
    scales = f"{form.scale_dtype} scales" + f" in groups of {form.group_size}" * bool(
        form.group_size
    )
    return name, outcome._replace(detail=f"for {form.codes} codes with {scales}: {outcome.detail}")
