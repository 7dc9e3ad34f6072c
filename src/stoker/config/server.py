"""The settings of the routes, and of the HTTP server around them."""

from __future__ import annotations

import logging
import os
from typing import Any

from stoker.config import types
from stoker.config.compat import SERVICE_FLAGS
from stoker.config.settings import Settings, option

_SECONDS = types.number("0 or more seconds", lambda seconds: seconds >= 0)


class ServiceArgs(Settings):
    """How requests are answered, whether they come over HTTP or in a batch file."""

    compat_flags = SERVICE_FLAGS

    served_model_name: list[str] = option(
        types.NAMES, list, "Names that requests may use; replies use the first. By default, MODEL."
    )
    enable_prompt_tokens_details: bool = option(
        types.SWITCH, False, "Report cached tokens in usage.", also="--enable-cache-report"
    )
    enable_force_include_usage: bool = option(
        types.SWITCH, False, "Put the usage in every chunk of a stream, asked for or not."
    )
    enable_per_request_metrics: bool = option(
        types.SWITCH, False, "Report a completion's timings beside its usage."
    )
    trust_request_chat_template: bool = option(
        types.SWITCH, False, "Let a request bring its own chat template."
    )
    enable_prompt_token_ids: bool = option(
        types.SWITCH, False, "Let a chat bring its prompt as token ids, in kv_transfer_params."
    )
    response_role: str = option(types.TEXT, "assistant", "The role of a chat completion's reply.")
    reasoning_effort_map: dict[str, str] = option(
        types.RENAMING, dict, "Replaces a request's effort by one that the chat template knows."
    )
    return_tokens_as_token_ids: bool = option(
        types.SWITCH, False, "Write the tokens in logprobs as token_id:N."
    )
    responses_store_bytes: int = option(
        types.BYTES_OR_ZERO,
        64 << 20,
        "The most memory for stored responses, which previous_response_id continues; 0 for none.",
    )
    incremental_streaming_output: bool = option(
        types.SWITCH,
        False,
        "Stream only what is new from /generate, not all so far.",
        also="--stream-output",
    )
    enable_control_routes: bool = option(
        types.SWITCH,
        lambda: os.environ.get("VLLM_SERVER_DEV_MODE", "").lower() in ("1", "true"),
        "Let clients pause the engine, put it to sleep and replace its weights. "
        "By default, on with VLLM_SERVER_DEV_MODE=1.",
    )
    allow_runtime_lora_updating: bool = option(
        types.SWITCH,
        lambda: os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").lower() in ("1", "true"),
        "Let clients load and unload adapters; also VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.",
    )
    max_tokenize_tokens: int = option(
        types.integer(-1), 0, "The most tokens for routes that convert or count them; 0 for any."
    )
    enable_log_requests: bool = option(
        types.SWITCH, False, "Log a line for each request.", also="--log-requests"
    )


class ServerArgs(ServiceArgs):
    """Checked on creation: raises `StartError`."""

    models_dir: str | None = option(
        types.PATH, None, "Also serve the models in this folder, each by its own name."
    )
    model_idle_timeout: float | None = option(
        types.POSITIVE, None, "Unload a model after so many seconds without a request."
    )
    host: str = option(types.TEXT, "127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
    port: int = option(types.integer(0, 65535), 8000, "The port to listen on; 0 for any free one.")
    uds: str | None = option(
        types.or_none(types.PATH, "none", "false"),
        None,
        "Listen on this Unix socket, and on no port.",
    )
    root_path: str | None = option(
        types.PREFIX,
        None,
        "The prefix under which a proxy offers the routes.",
        also="--fastapi-root-path",
    )
    api_key: list[str] = option(
        types.KEYS, list, "Requests need one of these keys. By default, VLLM_API_KEY if set."
    )
    allowed_hosts: list[str] = option(
        types.guard(types.SERVER_HOSTS, "leave the names unchecked"),
        list,
        "Names besides localhost by which clients reach the server.",
    )
    allowed_origins: list[str] = option(
        types.ORIGINS, list, "Origins whose web pages may call the server; * for all."
    )
    allowed_methods: list[str] = option(
        types.guard(types.WORDS, "allow every method"),
        list,
        "Methods that those pages may use. By default, all.",
    )
    allowed_headers: list[str] = option(
        types.guard(types.WORDS, "allow every header"),
        list,
        "Headers that those pages may send. By default, all.",
    )
    allow_credentials: bool = option(types.SWITCH, False, "Let those pages send cookies.")
    ssl_certfile: str | None = option(
        types.guard(types.PATH, "turn off TLS"), None, "Speak HTTPS, with this PEM certificate."
    )
    ssl_keyfile: str | None = option(types.PATH, None, "Its private key, if not in the same file.")
    ssl_keyfile_password: str | None = option(types.PASSWORD, None, "The key's password.")
    ssl_ca_certs: str | None = option(types.PATH, None, "Who may sign the certificates of clients.")
    ssl_cert_reqs: int = option(
        types.guard(types.integer(0, 2), "let in clients without a certificate"),
        0,
        "A client's certificate is ignored (0), optional (1) or needed (2).",
    )
    ssl_ciphers: str | None = option(types.TEXT, None, "The ciphers of TLS 1.2, in OpenSSL's form.")
    max_queued_requests: int = option(
        types.integer(0),
        16384,
        "How many sequences may wait beyond --max-num-seqs; more get a 503.",
    )
    max_num_queued_reqs: int | None = option(
        types.COUNT, None, "That bound as vLLM counts it, with the running ones; it replaces that."
    )
    max_queued_bytes: int = option(
        types.BYTES, 2 << 30, "The most memory for the bodies and prompts of unfinished requests."
    )
    client_timeout: float = option(
        types.POSITIVE, 60, "Seconds to wait for a client that has stopped sending or reading."
    )
    shutdown_timeout: float = option(
        _SECONDS, 25, "Seconds that requests get to end after SIGTERM."
    )
    watchdog_timeout: float = option(
        _SECONDS, 300, "/health fails once a step makes no progress for this long; 0 for never."
    )
    enable_request_id_headers: bool = option(
        types.SWITCH, False, "Give each reply its request's X-Request-Id, or a random one."
    )
    enable_tokenizer_info_endpoint: bool = option(
        types.SWITCH, False, "Serve /tokenizer_info, which shows the chat template."
    )
    disable_fastapi_docs: bool = option(types.SWITCH, False, "Do not serve /openapi.json.")
    otlp_traces_endpoint: str | None = option(
        types.or_none(types.TEXT, "", "none"),
        None,
        "Send OpenTelemetry traces to this collector. Needs the otel extra.",
    )
    disable_log_stats: bool = option(types.SWITCH, False, "Do not log the throughput.")
    log_stats_interval: float = option(
        types.number("at least 0.01 seconds", lambda seconds: seconds >= 0.01),
        10,
        "Seconds between the lines that log it.",
    )
    uvicorn_log_level: str = option(
        types.choice("critical", "error", "warning", "info", "debug", "trace", warn="warning"),
        "warning",
        "How much the HTTP layer logs.",
        also="--log-level --log-level-http",
    )

    __repr__ = object.__repr__  # the usual one would show the keys

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        warn = logging.getLogger("stoker").warning
        if not self.api_key and (inherited := os.environ.get("VLLM_API_KEY", "").strip()):
            vars(self)["api_key"] = types.KEYS.read("VLLM_API_KEY", inherited)
        if self.ssl_ca_certs and not self.ssl_cert_reqs:
            warn("--ssl-ca-certs has no effect: no client is checked without --ssl-cert-reqs.")
        if not self.allowed_origins:
            for name in ("allowed_methods", "allowed_headers", "allow_credentials"):
                if getattr(self, name):
                    warn("--%s has no effect: --allowed-origins is empty.", name.replace("_", "-"))
