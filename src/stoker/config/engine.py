"""The settings of a model and its engine: flags of `stoker serve`, and keywords of `LLM`."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Any, Literal

from stoker.config import lora, types
from stoker.config.compat import ENGINE_FLAGS
from stoker.config.flags import Flag
from stoker.config.foreign import foreign_flags
from stoker.config.nested import (
    AuxOutputConfig,
    PoolerConfig,
    SpeculativeConfig,
    StructuredOutputsConfig,
    WatermarkConfig,
    read_speculation,
)
from stoker.config.parsers import REASONING_PARSER, TOOL_CALL_PARSER
from stoker.config.settings import Settings, option
from stoker.errors import StartError

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace

_NEED_LORA = ("max_loras", "max_lora_rank", "lora_target_modules", "enable_dora", "max_cpu_loras")
_CHECKED_FORMS = ("aux_output", "speculation", "pooler", "structured_outputs", "watermarking")


def _invariance_from_environment() -> bool:
    return os.environ.get("VLLM_BATCH_INVARIANT", "").lower() in ("1", "true")


class EngineArgs(Settings):
    """The settings of a model and its engine.

    They are checked on creation, which raises `StartError`. The keywords of vLLM and SGLang are
    taken too.
    """

    compat_flags = ENGINE_FLAGS

    model: str = option(
        types.PATH,
        None,
        "A name on the Hugging Face hub, a folder or a GGUF file. NAME:Q4_K_M picks a GGUF file.",
        also="--model-path",
    )
    tokenizer: str | None = option(
        types.PATH, None, "Take the tokenizer from another model.", also="--tokenizer-path"
    )
    skip_tokenizer_init: bool = option(
        types.SWITCH,
        False,
        "Read no tokenizer: prompts and replies are token ids alone.",
        also="--tokens-only",
    )
    revision: str | None = option(types.TEXT, None, "A branch, tag or commit on the hub.")
    tokenizer_revision: str | None = option(
        types.or_none(types.TEXT, "", "none", "false"),
        None,
        "May only repeat --revision, which holds for the model's tokenizer too.",
    )
    download_dir: str | None = option(types.PATH, None, "Use this folder as the hub cache.")
    hf_token: str | bool | None = option(
        types.TOKEN,
        None,
        "The hub's access token; false sends none. By default, HF_TOKEN or your login's.",
    )
    hf_overrides: dict[str, Any] = option(
        types.JSON,
        dict,
        "Keys that replace those of the model's config, as config.json names them.",
        also="--json-model-override-args",
    )
    runner: Literal["auto", "generate", "pooling"] = option(
        types.choice("auto", "generate", "pooling"),
        "auto",
        "Generate text, or give embeddings and scores. By default, what the model is made for.",
    )
    convert: Literal["auto", "none", "embed", "classify"] = option(
        types.choice("auto", "none", "embed", "classify"),
        "auto",
        "Run any model as an embedder, or one that has a classifier's weights as that.",
    )
    pooler_config: dict[str, Any] = option(
        types.JSON,
        dict,
        'Replaces the pooling that the model names: {"pooling_type": "MEAN"}.',
        also="--override-pooler-config",
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        types.DTYPE,
        "auto",
        "The type of the weights and the KV cache; half and float work too.",
    )
    quantization: str | None = option(
        types.or_none(types.QUANTIZATION, "none", "auto"),
        None,
        "The first five quantise a 16-bit checkpoint on loading. A stored format needs no flag.",
        also="-q",
    )
    kv_cache_dtype: Literal["auto", "fp8_e4m3", "fp8_e5m2", "bfloat16", "float16"] = option(
        types.CACHE_DTYPE,
        "auto",
        "The type of the KV cache: auto is --dtype, and fp8 is fp8_e4m3.",
    )
    load_format: Literal["auto", "safetensors", "gguf", "dummy", "bitsandbytes", "mistral"] = (
        option(
            types.LOAD_FORMAT,
            "auto",
            "auto prefers safetensors to gguf; dummy makes up random weights; bitsandbytes is "
            "--quantization bitsandbytes; mistral is auto.",
        )
    )
    weight_cache_bytes: int = option(
        types.BYTES_OR_ZERO,
        32 << 30,
        "The most disk for packed weights, which make later starts quick; 0 for none.",
    )
    max_model_len: int | None = option(
        types.LENGTH,
        None,
        "Tokens of prompt and reply together. By default, the model's limit or the most that fit.",
        also="--context-length",
    )
    seed: int = option(
        types.integer(0), 0, "Seeds the requests that bring no seed.", also="--random-seed"
    )
    gpu_memory_utilization: float | None = option(
        types.FRACTION,
        None,
        "The share of memory for the weights, the workspace and the KV cache; 0.9 of a GPU.",
        also="--device-memory-utilization",
    )
    mem_fraction_static: float | None = option(
        types.FRACTION, None, "The share of memory for the weights and the KV cache alone."
    )
    max_memory_bytes: int | None = option(
        types.BYTES,
        None,
        "Plan as if a device had only so much memory. Several models share it.",
    )
    kv_cache_memory_bytes: int | None = option(
        types.BYTES,
        None,
        "The size of the KV cache and any recurrent state. By default, sized to the machine.",
    )
    max_mamba_cache_size: int | None = option(
        types.integer(2),
        None,
        "The number of slots of recurrent state. A running sequence takes two.",
    )
    mamba_full_memory_ratio: float | None = option(
        types.POSITIVE, None, "The memory for recurrent state, over that for KV pages."
    )
    enable_prefix_caching: bool = option(
        types.SWITCH, True, "Reuse the work done on a prompt that starts the same way."
    )
    kv_cache_dir: str | None = option(
        types.PATH, None, "Also keep the prefix cache in this folder, where it outlasts a restart."
    )
    kv_cache_dir_bytes: int = option(
        types.BYTES, 16 << 30, "The most disk for that, for all the models that use the folder."
    )
    max_num_seqs: int = option(
        types.COUNT, 256, "The most sequences that run at once.", also="--max-running-requests"
    )
    max_num_batched_tokens: int | None = option(
        types.LENGTH,
        None,
        "The most tokens in one step. By default the backend chooses.",
        also="--chunked-prefill-size",
    )
    target_token_gap: float | None = option(
        types.number("a number of seconds from 0 to 3600", lambda real: 0 <= real <= 3600),
        None,
        "Seconds between a stream's tokens while prompts run: 0.1, or offline 0, for no limit.",
    )
    scheduling_policy: Literal["fcfs", "priority"] = option(
        types.choice("fcfs", "priority"), "fcfs", "Serve by arrival, or lowest priority first."
    )
    enable_prompt_embeds: bool = option(
        types.SWITCH, False, "Let a prompt in Python be its embeddings. No route takes them."
    )
    enable_return_routed_experts: bool = option(
        types.SWITCH, False, "Give each sample the experts that its tokens chose."
    )
    return_sampling_mask: bool = option(
        types.SWITCH, False, "Give each sampled token those that top-k, top-p and min-p kept."
    )
    aux_output_config: dict[str, Any] = option(
        types.JSON, dict, 'Options for the routed experts: {"compact_layers": true}.'
    )
    max_logprobs: int = option(
        types.integer(-1), 20, "The most logprobs a request may ask for per token; -1 for any."
    )
    logprobs_mode: str = option(
        types.choice("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"),
        "raw_logprobs",
        "Report values from before or after penalties, temperature and truncation.",
    )
    generation_config: str = option(
        types.PATH,
        "auto",
        "Where sampling defaults come from: auto (the model), vllm (nowhere) or a folder.",
    )
    override_generation_config: dict[str, Any] = option(
        types.JSON,
        dict,
        "Sampling defaults that replace the model's.",
        also="--preferred-sampling-params",
    )
    chat_template: str | None = option(
        types.PATH, None, "A Jinja chat template, as a file or as text."
    )
    default_chat_template_kwargs: dict[str, Any] = option(
        types.JSON, dict, "Variables for the chat template, unless a request sets them."
    )
    trust_request_special_tokens: bool = option(
        types.SWITCH, False, "Let the text of a chat write special tokens, as the template does."
    )
    tool_call_parser: str = option(
        TOOL_CALL_PARSER,
        "auto",
        "The format of tool calls. By default, the chat template's.",
    )
    reasoning_parser: str = option(
        REASONING_PARSER,
        "auto",
        "The format of reasoning. By default, the chat template's.",
    )
    limit_mm_per_prompt: dict[str, int] = option(
        types.MEDIA_COUNTS,
        types.DEFAULT_MEDIA_COUNTS.copy,
        "The most images and videos in one prompt. With neither, the vision tower is not loaded.",
        also="--limit-mm-data-per-request",
    )
    language_model_only: bool = option(
        types.SWITCH, False, "Do not load the vision tower.", also="--disable-multimodal"
    )
    mmproj: str | None = option(
        types.or_none(types.PATH, ""),
        None,
        "A GGUF model's vision tower. By default, the mmproj file beside it.",
    )
    mm_processor_kwargs: dict[str, Any] = option(
        types.JSON, dict, "Options of the model's image processor, such as max_pixels."
    )
    mm_processor_cache_gb: float = option(
        types.GIB,
        0.5,
        "GiB for the vision tower's outputs, and as much again for media that have a uuid.",
    )
    allowed_local_media_path: str | None = option(
        types.or_none(types.PATH, ""), None, "Requests may name the files within this folder."
    )
    allowed_media_domains: list[str] = option(
        types.MEDIA_HOSTS,
        list,
        "Fetch only from these hosts, which may be private; '*' is any public host, the default.",
    )
    media_fetch_timeout: float = option(
        types.number("a number of seconds from 0 to 86400", lambda real: 0 < real <= 86400),
        20,
        "Seconds for fetching one URL, redirects included.",
        also="--media-url-timeout",
    )
    max_media_bytes: int = option(types.BYTES, 64 << 20, "The largest image or video file.")
    max_media_pixels: int = option(types.COUNT, 64 << 20, "The most pixels in an image or a frame.")
    max_video_frames: int = option(types.COUNT, 20_000, "The most frames in a video file.")
    enable_lora: bool = option(
        types.SWITCH, False, "Make slots for LoRA adapters. --lora-modules implies it."
    )
    lora_modules: list[lora.LoraModule] = option(
        lora.MODULES, list, "Adapters that requests may name as their model.", also="--lora-paths"
    )
    max_loras: int | None = option(
        types.integer(1, 1024),
        None,
        "The most adapters in one step. By default, as many as --lora-modules has, from 1 to 8.",
        also="--max-loras-per-batch --max-device-loras",
    )
    max_lora_rank: int | None = option(
        types.integer(1, 1024),
        None,
        "The highest rank of an adapter. By default 16, or the highest of --lora-modules.",
    )
    lora_target_modules: list[str] = option(
        lora.TARGETS,
        list,
        "The layers that take adapters, such as q_proj, lm_head, experts or all. By default "
        "all-linear, and what --lora-modules needs.",
    )
    enable_dora: bool = option(
        types.SWITCH, False, "Give the slots room for DoRA. One in --lora-modules implies it."
    )
    max_cpu_loras: int | None = option(
        types.COUNT,
        None,
        "How many of the adapters that a LoRARequest has brought stay in memory. By default 8.",
    )
    speculative_config: dict[str, Any] = option(
        types.DRAFTS,
        dict,
        'Where draft tokens come from. On a CPU the default is lookup; {"method": "none"} is none.',
        also="-sc",
    )
    structured_outputs_config: dict[str, Any] = option(
        types.JSON, dict, "Options for all structured output, such as disable_any_whitespace."
    )
    watermark_config: dict[str, Any] = option(
        types.WATERMARK, dict, 'On a CPU, mark sampled text for a detector: {"key_file": "PATH"}.'
    )
    device: str = option(
        types.DEVICE,
        types.device_from_environment,
        "auto (the best that works), cpu, cuda, cuda:N or mps; ROCm is cuda. Also STOKER_DEVICE.",
    )
    backend: Literal["auto", "cpu", "triton", "torch"] = option(
        types.choice("auto", "cpu", "triton", "torch"),
        "auto",
        "stoker's kernels for the CPU or for a GPU, or plain PyTorch. auto goes by the device.",
    )
    batch_invariant: bool = option(
        types.SWITCH,
        _invariance_from_environment,
        "On a GPU, give the same bits in any batch, as the CPU does; also VLLM_BATCH_INVARIANT=1.",
        also="--enable-deterministic-inference",
    )
    enforce_eager: bool = option(
        types.SWITCH,
        False,
        "Capture no CUDA graphs.",
        also="--disable-cuda-graph --disable-decode-cuda-graph",
    )
    cudagraph_capture_sizes: list[int] | None = option(
        types.SIZES,
        None,
        "The numbers of tokens that steps are padded to, each with its CUDA graph.",
        also="--cuda-graph-sizes --cuda-graph-bs --cuda-graph-bs-decode",
    )
    max_cudagraph_capture_size: int | None = option(
        types.COUNT,
        None,
        "Larger steps run without a CUDA graph.",
        also="--cuda-graph-max-bs --cuda-graph-max-bs-decode",
    )
    cudagraph_capture_at_start: bool = option(
        types.SWITCH,
        False,
        "Capture all CUDA graphs at the start and on waking, and none while serving.",
    )
    fp8_activations: bool = option(
        types.SWITCH,
        True,
        "On a GPU with FP8 tensor cores, round activations to FP8 if the checkpoint asks for that.",
    )
    async_scheduling: bool = option(
        types.SWITCH, True, "On a GPU, launch each step before the last one's tokens are read."
    )
    engine_process: bool | None = option(
        types.SWITCH,
        None,
        "Run each engine in a process of its own. By default, `serve` and `run-batch` do on a GPU.",
    )
    tensor_parallel_size: int = option(
        types.RANKS, 1, "Split every layer over so many ranks.", also="-tp --tp-size"
    )
    pipeline_parallel_size: int = option(
        types.RANKS, 1, "Deal the layers into so many stages.", also="-pp --pp-size"
    )
    data_parallel_size: int = option(
        types.RANKS,
        1,
        "Run so many replicas of the model behind one port.",
        also="-dp --dp-size",
    )
    enable_expert_parallel: bool = option(
        types.SWITCH,
        False,
        "Give each tensor rank some whole experts, not a slice of every one.",
        also="-ep --enable-ep-moe",
    )
    distributed_executor_backend: Literal["mp", "ray"] = option(
        types.choice("mp", "ray", uni="mp"),
        "mp",
        "Run ranks as processes on this host, or as actors of a Ray cluster.",
    )
    threads: int | None = option(
        types.integer(1, 4096), None, "Compute threads of each rank. By default, one per core."
    )
    isa: str = option(
        types.ISA,
        types.isa_from_environment,
        "The instruction set of the CPU kernels; also STOKER_ISA.",
    )
    strict: bool = option(types.SWITCH, False, "Fail rather than fall back to a slower path.")

    if TYPE_CHECKING:  # not fields, but the checked forms of the JSON flags
        aux_output: AuxOutputConfig
        pooler: PoolerConfig
        speculation: SpeculativeConfig | None
        structured_outputs: StructuredOutputsConfig
        watermarking: WatermarkConfig | None

    def __init__(self, model: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        for name in _CHECKED_FORMS:  # as in `EngineArgs(**vars(args))`; they are made anew below
            if isinstance(keywords.get(name), Settings | None):
                keywords.pop(name, None)
        super().__init__(model=model, **keywords)
        if not self.model:
            raise StartError(
                "No model was given: name one on the Hugging Face hub, a folder or a GGUF file."
            )
        if self.tokenizer_revision and (
            self.tokenizer_revision != (self.revision or "main")
            or self.tokenizer not in (None, self.model)
        ):
            raise StartError(
                "--tokenizer-revision may only repeat the --revision of the model's own tokenizer: "
                "give --tokenizer a folder that holds any other."
            )
        if self.load_format == "mistral":  # whose repositories mostly hold the weights twice
            notice = "--load-format mistral has no effect: the weights are those of config.json."
            logging.getLogger("stoker").warning(notice)
            vars(self)["load_format"] = "auto"
        if (self.load_format, self.quantization) == ("safetensors", "gguf"):
            raise StartError(
                "--load-format safetensors contradicts --quantization gguf: drop one of them."
            )
        if self.load_format == "bitsandbytes":
            if self.quantization not in (None, "bitsandbytes"):
                raise StartError(
                    f"--load-format bitsandbytes contradicts --quantization {self.quantization}: "
                    "drop one of them."
                )
            vars(self)["quantization"] = "bitsandbytes"
        vars(self)["enable_lora"] = self.enable_lora or bool(self.lora_modules)
        for name in _NEED_LORA:
            if getattr(self, name) and not self.enable_lora:
                notice = f"--{name.replace('_', '-')} has no effect: --enable-lora is not set."
                logging.getLogger("stoker").warning(notice)
        if self.return_sampling_mask and not self.logprobs_mode.startswith("processed"):
            raise StartError(
                "--return-sampling-mask needs --logprobs-mode processed_logprobs, so that a "
                "token's logprob is one among its mask."
            )
        routed = {"enable_return_routed_experts": True} if self.enable_return_routed_experts else {}
        marks = self.watermark_config
        vars(self).update(
            watermarking=WatermarkConfig.within("--watermark-config", marks) if marks else None,
            aux_output=AuxOutputConfig.within(
                "--aux-output-config", self.aux_output_config | routed
            ),
            pooler=PoolerConfig.within("--pooler-config", self.pooler_config),
            speculation=read_speculation(self.speculative_config, self.strict),
            structured_outputs=StructuredOutputsConfig.within(
                "--structured-outputs-config", self.structured_outputs_config
            ),
        )

    @classmethod
    def add_cli_args(cls, parser: ArgumentParser) -> ArgumentParser:
        """Adds the engine's flags to a script's parser, and returns that."""
        from stoker.config.argparse_flags import add_flags

        add_flags(parser, "Model and engine", cls._all_flags())
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> EngineArgs:
        """The settings in what that parser has read, by their names. The rest is left out."""
        from stoker.config.argparse_flags import read_flags

        return cls(**read_flags(args, cls._all_flags()))

    @classmethod
    def _all_flags(cls) -> list[Flag]:
        return [*cls.flags(), *dict.fromkeys(foreign_flags(cls).values())]
