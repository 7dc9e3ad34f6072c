"""The flags of vLLM and SGLang, retired ones too, that are not fields of stoker's settings.

Each is translated to a field, accepted with a notice, or refused. None is ignored in silence.
"""

from __future__ import annotations

from stoker.config.flags import Flag, NoEffect, Refused, Translated
from stoker.config.types import (
    ANY,
    ANY_LIST,
    COUNT,
    JSON,
    PATH,
    POSITIVE,
    SWITCH,
    TEXT,
    FlagType,
    choice,
    integer,
)

_NO_COMPILER = "stoker does not use torch.compile"
_OWN_KERNELS = "stoker picks its own kernels"
_NCCL = "GPU ranks always communicate through torch.distributed"
_HOSTS = "several hosts are joined by --distributed-executor-backend ray"
_ONE_LOOP = "--async-scheduling decides whether steps overlap"
_CHUNKS = "long prompts always run in chunks of at most --max-num-batched-tokens"
_CACHE_SIZE = "--kv-cache-memory-bytes sizes the KV cache"
_FLOAT32_STATE = "recurrent state is always float32"
_SNAPSHOTS = "with prefix caching, stoker chooses where to keep snapshots of recurrent state"
_DRAFT_STATES = "each draft token's state takes a spare slot"
_NO_SWAP = "a preempted request is computed again, and nothing is swapped out"
_SLEEP = "stoker can always sleep, and over HTTP with --enable-control-routes"
_TRANSFER = "new weights come from a stream of tensors or from a folder"
_TOWER_ADAPTERS = "only the language model takes adapters"
_TOKENIZERS = "stoker finds a model's tokenizer and its chat format by the model's files"
_OWN_TOKENIZERS = "slow mistral deepseek_v32 deepseek_v4 glm5_next qwen4 cohere"
_LAYOUTS = "stoker reads config.json with safetensors files, or a GGUF file"
_OWN_CONFIG = "a GGUF file holds its own config, and --hf-overrides changes any model's"
_SERVER_ONLY = "only `stoker serve` uses it"
NO_PLUGINS = "stoker loads no parser plugins, and with no such flags finds a model's formats itself"
ONE_GRAMMAR_BACKEND = "structured output always runs on llguidance"
OUR_GRAMMAR_BACKEND = "auto guidance llguidance"


def _key(spellings: str, flag_type: FlagType, field: str, key: str) -> Translated:
    """A flag that sets one key of a JSON flag."""
    dotted = f"--{field.replace('_', '-')}.{key}"
    return Translated(spellings, flag_type, dotted, lambda value: {field: {key: value}})


_DRAFTS, _GRAMMARS = "speculative_config", "structured_outputs_config"

_TASKS = {
    "auto": {},
    "generate": {"runner": "generate"},
    "embed": {"convert": "embed"},
    "classify": {"convert": "classify"},
    "score": {"runner": "pooling"},
}

_TRANSLATED = (
    Translated(
        "--task", choice(*_TASKS, embedding="embed"), "--runner and --convert", _TASKS.__getitem__
    ),
    Translated(
        "--is-embedding", SWITCH, "--runner pooling", lambda on: {"runner": "pooling"} if on else {}
    ),
    Translated(
        "--expert-parallel-size --ep-size",
        COUNT,
        "--enable-expert-parallel, if above 1",
        lambda size: {"enable_expert_parallel": size > 1},
    ),
    Translated(
        "--disable-mm-preprocessor-cache",
        SWITCH,
        "--mm-processor-cache-gb 0",
        lambda off: {"mm_processor_cache_gb": 0} if off else {},
    ),
    Translated(
        "--disable-radix-cache",
        SWITCH,
        "--no-enable-prefix-caching",
        lambda off: {"enable_prefix_caching": not off},
    ),
    Translated(
        "--disable-overlap-schedule",
        SWITCH,
        "--no-async-scheduling",
        lambda off: {"async_scheduling": not off},
    ),
    Translated(
        "--sampling-defaults",
        choice("model", "openai"),
        "--generation-config auto or vllm",
        lambda source: {"generation_config": "auto" if source == "model" else "vllm"},
    ),
    _key("--rope-scaling", JSON, "hf_overrides", "rope_scaling"),
    _key("--rope-theta", POSITIVE, "hf_overrides", "rope_theta"),
    _key("--speculative-algorithm", TEXT, _DRAFTS, "method"),
    _key("--speculative-model --speculative-draft-model-path", PATH, _DRAFTS, "model"),
    _key(
        "--num-speculative-tokens --speculative-num-steps", COUNT, _DRAFTS, "num_speculative_tokens"
    ),
    Translated(
        "--speculative-num-draft-tokens",
        integer(2),
        "--speculative-config.num_speculative_tokens, plus one",
        lambda verified: {_DRAFTS: {"num_speculative_tokens": verified - 1}},
    ),
    _key("--speculative-draft-model-revision", TEXT, _DRAFTS, "revision"),
    _key("--speculative-draft-model-quantization", TEXT, _DRAFTS, "quantization"),
    _key("--ngram-prompt-lookup-min", COUNT, _DRAFTS, "prompt_lookup_min"),
    _key("--ngram-prompt-lookup-max", COUNT, _DRAFTS, "prompt_lookup_max"),
    _key(
        "--guided-decoding-disable-any-whitespace --constrained-json-disable-any-whitespace",
        SWITCH,
        _GRAMMARS,
        "disable_any_whitespace",
    ),
    _key(
        "--guided-decoding-disable-additional-properties",
        SWITCH,
        _GRAMMARS,
        "disable_additional_properties",
    ),
    _key("--constrained-json-whitespace-pattern", TEXT, _GRAMMARS, "whitespace_pattern"),
)

_NO_EFFECT = (
    NoEffect("--trust-remote-code", SWITCH, "stoker never runs code from a checkpoint"),
    NoEffect("--code-revision", ANY, "stoker never runs code from a checkpoint"),
    NoEffect("--optimization-level -O", ANY, _NO_COMPILER),
    NoEffect("--compilation-config -cc", ANY, _NO_COMPILER),
    NoEffect("--enable-torch-compile", SWITCH, _NO_COMPILER),
    NoEffect("--torch-compile-max-bs", ANY, _NO_COMPILER),
    NoEffect("--disable-prefill-cuda-graph", SWITCH, "any small step replays the same CUDA graphs"),
    NoEffect("--max-seq-len-to-capture", ANY, "a CUDA graph serves sequences of any length"),
    NoEffect("--attention-backend", ANY, _OWN_KERNELS, neutral="auto"),
    NoEffect("--sampling-backend", ANY, _OWN_KERNELS),
    NoEffect("--disable-cascade-attn", SWITCH, _OWN_KERNELS),
    NoEffect("--model-impl", ANY, "stoker runs its own model code", neutral="auto"),
    NoEffect("--block-size --page-size", ANY, "a page of KV cache holds 16 tokens", neutral="16"),
    NoEffect("--use-v2-block-manager", SWITCH, "stoker has one kind of KV cache"),
    NoEffect("--max-total-tokens", ANY, _CACHE_SIZE),
    NoEffect("--num-gpu-blocks-override", ANY, _CACHE_SIZE),
    NoEffect("--prefix-caching-hash-algo", ANY, "the prefix cache has one way to match pages"),
    NoEffect("--mamba-cache-dtype", ANY, _FLOAT32_STATE, neutral="auto float32"),
    NoEffect("--mamba-ssm-cache-dtype --mamba-ssm-dtype", ANY, _FLOAT32_STATE, "auto float32"),
    NoEffect("--enable-mamba-cache-stochastic-rounding", SWITCH, _FLOAT32_STATE),
    NoEffect("--enable-int8-mamba-checkpoint", SWITCH, _FLOAT32_STATE),
    NoEffect("--mamba-cache-philox-rounds", ANY, _FLOAT32_STATE),
    NoEffect("--int8-mamba-ckpt-size", ANY, _FLOAT32_STATE),
    NoEffect("--mamba-cache-mode", ANY, _SNAPSHOTS, neutral="auto"),
    NoEffect("--mamba-scheduler-strategy --mamba-radix-cache-strategy", ANY, _SNAPSHOTS, "auto"),
    NoEffect("--mamba-block-size", ANY, _SNAPSHOTS),
    NoEffect("--mamba-track-interval", ANY, _SNAPSHOTS),
    NoEffect("--prefix-cache-retention-interval", ANY, _SNAPSHOTS),
    NoEffect("--enable-mamba-shared-prefix-checkpoint", SWITCH, _SNAPSHOTS, neutral="true"),
    NoEffect("--prefix-match-unit", ANY, "prefixes match in pages of 16 tokens", neutral="16"),
    NoEffect("--use-replayssm --enable-linear-replayssm-spec", SWITCH, _DRAFT_STATES),
    NoEffect("--replayssm-buffer-len", ANY, _DRAFT_STATES),
    NoEffect("--mamba-backend", ANY, _OWN_KERNELS, neutral="auto"),
    NoEffect("--mamba-ssu-algorithm", ANY, _OWN_KERNELS, neutral="auto"),
    NoEffect("--gdn-prefill-backend", ANY, _OWN_KERNELS, neutral="auto"),
    NoEffect("--linear-attn-backend", ANY, _OWN_KERNELS, neutral="auto"),
    NoEffect(
        "--disable-hybrid-kv-cache-manager", SWITCH, "each kind of layer keeps only what it reads"
    ),
    NoEffect("--swap-space", ANY, _NO_SWAP, neutral="0"),
    NoEffect("--preemption-mode", ANY, _NO_SWAP, neutral="recompute"),
    NoEffect("--cpu-offload-gb", ANY, "the weights stay in one memory", neutral="0"),
    NoEffect("--enable-chunked-prefill", SWITCH, _CHUNKS, neutral="true"),
    NoEffect("--max-prefill-tokens", ANY, _CHUNKS),
    NoEffect("--long-prefill-token-threshold", ANY, _CHUNKS, neutral="0"),
    NoEffect("--max-num-partial-prefills", ANY, _CHUNKS),
    NoEffect("--enable-mixed-chunk", SWITCH, _CHUNKS, neutral="true"),
    NoEffect("--schedule-conservativeness", ANY, "a request runs as soon as there is room"),
    NoEffect("--schedule-policy", ANY, "--scheduling-policy sets the order", neutral="fcfs"),
    NoEffect("--disable-async-output-proc", SWITCH, _ONE_LOOP),
    NoEffect("--num-scheduler-steps", ANY, _ONE_LOOP, neutral="1"),
    NoEffect("--stream-interval", ANY, "tokens are sent as they come", neutral="1"),
    NoEffect("--enable-dp-attention", SWITCH, "tensor ranks split attention by its heads"),
    NoEffect("--enable-p2p-check", SWITCH, _NCCL),
    NoEffect("--base-gpu-id", ANY, "--device cuda:N names the first GPU", neutral="0"),
    NoEffect("--node-rank", ANY, _HOSTS, neutral="0"),
    NoEffect("--dist-init-addr", ANY, _HOSTS),
    NoEffect("--disable-custom-all-reduce", SWITCH, _NCCL, neutral="true false"),
    NoEffect("--max-parallel-loading-workers", ANY, "all ranks load at once, each its own slice"),
    NoEffect("--speculative-eagle-topk", ANY, "drafts form a chain, not a tree", neutral="1"),
    NoEffect(
        "--guided-decoding-backend --grammar-backend",
        ANY,
        ONE_GRAMMAR_BACKEND,
        neutral=OUR_GRAMMAR_BACKEND,
    ),
    NoEffect(
        "--guided-decoding-disable-fallback", SWITCH, ONE_GRAMMAR_BACKEND, neutral="true false"
    ),
    NoEffect("--enable-multimodal", SWITCH, "a model's vision tower is loaded", neutral="true"),
    NoEffect("--mm-encoder-tp-mode", ANY, "a vision tower is never split among ranks"),
    NoEffect("--mm-processor-cache-type", ANY, "pictures are cached in the engine's process"),
    NoEffect("--skip-mm-profiling", SWITCH, "memory is computed, not profiled", neutral="true"),
    NoEffect("--enable-sleep-mode --enable-memory-saver", SWITCH, _SLEEP),
    NoEffect("--weight-transfer-config", ANY, _TRANSFER),
    NoEffect("--lora-dtype", ANY, "adapters have the model's --dtype", neutral="auto"),
    NoEffect("--lora-backend", ANY, "adapters run on the kernels of --backend"),
    NoEffect("--max-lora-chunk-size", ANY, "adapters run on the kernels of --backend"),
    NoEffect("--fully-sharded-loras", SWITCH, "an adapter is split as its layer is"),
    NoEffect("--lora-extra-vocab-size", ANY, "adapters add no tokens", neutral="0"),
    NoEffect("--lora-eviction-policy", ANY, "the least recently used gives way", neutral="lru"),
    NoEffect("--max-loaded-loras", ANY, "an adapter stays until it is unloaded"),
    NoEffect("--skip-tokenizer-init", SWITCH, "the tokenizer is always loaded"),
    NoEffect("--disable-log-stats", SWITCH, _SERVER_ONLY, neutral="true false"),
    NoEffect("--served-model-name", ANY_LIST, _SERVER_ONLY),
    NoEffect("--enable-log-requests", SWITCH, _SERVER_ONLY),
    NoEffect("--disable-log-requests", SWITCH, _SERVER_ONLY, neutral="true"),
    NoEffect("--otlp-traces-endpoint", ANY, _SERVER_ONLY),
    NoEffect("--use-tqdm-on-load", SWITCH, "only a long load shows progress", neutral="true"),
)

_REFUSED = (
    Refused("--calculate-kv-scales", SWITCH, "an fp8 KV cache has the checkpoint's scales, or 1"),
    Refused("--config-format", ANY, _LAYOUTS, neutral="auto hf"),
    Refused("--hf-config-path", ANY, _OWN_CONFIG),
    Refused("--hf-token", ANY, "set HF_TOKEN in the environment instead", neutral="false true"),
    Refused("--tokenizer-mode", ANY, _TOKENIZERS, "auto hf", harmless=_OWN_TOKENIZERS),
    Refused("--tokenizer-revision", ANY, "give --tokenizer a folder that holds that revision"),
    Refused("--disable-sliding-window", SWITCH, "attention follows the model's config"),
    Refused("--logits-processors", ANY_LIST, "stoker runs no custom code while sampling"),
    Refused("--enable-prompt-embeds", SWITCH, "a prompt is text or token ids"),
    Refused("--nnodes", ANY, _HOSTS, neutral="1"),
    Refused("--kv-transfer-config", ANY, "a KV cache never leaves its engine"),
    Refused("--worker-extension-cls", ANY, "stoker loads no code into its workers"),
    Refused("--default-mm-loras", ANY, "a request names its adapter"),
    Refused("--enable-tower-connector-lora", SWITCH, _TOWER_ADAPTERS),
    Refused("--media-io-kwargs", ANY, "a video's num_frames goes in --mm-processor-kwargs"),
    Refused("--reasoning-parser-plugin", ANY, NO_PLUGINS),
    Refused("--enable-reasoning", SWITCH, "give --reasoning-parser none instead", neutral="true"),
)

ENGINE_FLAGS: tuple[Flag, ...] = (*_TRANSLATED, *_NO_EFFECT, *_REFUSED)


_ONE_PROCESS = "the server and the engine share one process"
_LOG_LINES = "logs are plain lines on stderr"
_ONE_SPAN = "--otlp-traces-endpoint gets one span for each prompt"

SERVICE_FLAGS: tuple[Flag, ...] = (
    Translated(
        "--disable-log-requests",
        SWITCH,
        "--no-enable-log-requests",
        lambda off: {"enable_log_requests": not off},
    ),
    NoEffect("--max-log-len", ANY, _LOG_LINES),
    NoEffect("--log-config-file", ANY, _LOG_LINES),
    NoEffect("--enable-log-outputs", SWITCH, "replies are never logged"),
    NoEffect("--enable-auto-tool-choice", SWITCH, "tool calls are always parsed", neutral="true"),
    NoEffect(
        "--exclude-tools-when-tool-choice-none",
        SWITCH,
        "with that choice the model never sees the tools",
        neutral="true",
    ),
    Refused("--tool-parser-plugin", ANY, NO_PLUGINS),
    Refused("--response-role", ANY, "replies have the role assistant", neutral="assistant"),
    Refused("--enable-force-include-usage", SWITCH, "ask for usage in stream_options"),
    Refused(
        "--chat-template-content-format",
        ANY,
        "the template itself shows whether it reads text or parts",
        neutral="auto string",
    ),
)

SERVER_FLAGS: tuple[Flag, ...] = (
    NoEffect("--enable-metrics", SWITCH, "/metrics is always on", neutral="true"),
    NoEffect("--api-server-count -asc", ANY, _ONE_PROCESS, neutral="1"),
    NoEffect("--disable-frontend-multiprocessing", SWITCH, _ONE_PROCESS, neutral="true false"),
    NoEffect("--disable-fastapi-docs", SWITCH, "there are no such pages", neutral="true false"),
    NoEffect("--skip-server-warmup", SWITCH, "there is no warm-up", neutral="true false"),
    NoEffect("--disable-uvicorn-access-log", SWITCH, "--uvicorn-log-level decides what is logged"),
    NoEffect("--enable-request-id-headers", SWITCH, "the id of a request is in the reply's body"),
    NoEffect("--enable-server-load-tracking", SWITCH, "/metrics reports the load"),
    NoEffect("--decode-log-interval", ANY, "--log-stats-interval sets it, in seconds"),
    NoEffect("--collect-detailed-traces", ANY_LIST, _ONE_SPAN),
    NoEffect("--enable-trace", SWITCH, _ONE_SPAN),
    NoEffect("--max-num-queued-tokens", ANY, "--max-queued-bytes bounds the waiting prompts"),
    Refused("--admin-api-key", ANY_LIST, "each key of --api-key opens every route"),
    Refused("--enable-ssl-refresh", SWITCH, "certificates are read once, so restart to renew one"),
    Refused("--uds", ANY, "stoker listens on TCP only"),
    Refused("--middleware", ANY, "stoker loads no middleware"),
)
