"""What a page on disk must have in common with a start, for it to be used."""

from __future__ import annotations

import sys
from dataclasses import fields
from pathlib import Path

from stoker.checkpoint.kv_folder import KvFolder
from stoker.checkpoint.weight_cache import identify
from stoker.loader.plan import ModelPlan

# Flags that cannot change a page's bits. Any other does, as far as the disk is concerned.
_LEFT_OUT = {
    *("model", "revision", "download_dir", "lora_modules"),  # these count by what they lead to
    *("kv_cache_dir", "kv_cache_dir_bytes", "weight_cache_bytes", "mm_processor_cache_gb"),
    *("max_memory_bytes", "kv_cache_memory_bytes", "gpu_memory_utilization", "mem_fraction_static"),
    *("max_mamba_cache_size", "mamba_full_memory_ratio", "max_num_seqs", "target_token_gap"),
    *("hf_token", "watermark_config", "enable_return_routed_experts", "aux_output_config"),
    *("scheduling_policy", "engine_process", "strict", "max_logprobs", "logprobs_mode"),
    "return_sampling_mask",
    *("generation_config", "override_generation_config", "structured_outputs_config"),
    *("chat_template", "default_chat_template_kwargs", "tool_call_parser", "reasoning_parser"),
}


def open_folder(plan: ModelPlan, folder: str) -> KvFolder:
    """Salts, API keys, adapters and pictures are in the pages' own digests."""
    args, decoder = plan.args, plan.decoder
    flags = {x.name: getattr(args, x.name) for x in fields(args) if x.name not in _LEFT_OUT}
    models = [
        (model.config.values, model.dtype, model.weights and identify(model.weights.open().paths))
        for model in (decoder.model, decoder.model.draft_head, plan.checked.encoder)
        if model
    ]
    package = Path(__file__).parents[1]
    build = identify(each for kind in ("py", "so") for each in package.rglob(f"*.{kind}"))
    versions = [getattr(sys.modules.get(x), "__version__", None) for x in ("torch", "triton")]
    pages = [(x.pages.page_bytes, x.pages.slot_bytes, x.pages.groups) for x in decoder.executables]
    is_native = type(decoder.backend).__module__.startswith("stoker.backends.cpu")
    kernels = decoder.backend.description, None if is_native else versions
    about = {"model": decoder.model.source.name, "format": decoder.model.format}
    return KvFolder(folder, (flags, models, build, kernels, pages), about, args.kv_cache_dir_bytes)
