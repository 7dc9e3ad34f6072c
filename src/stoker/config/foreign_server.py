"""Flags of the vLLM and SGLang servers that are not fields of `ServiceArgs` or `ServerArgs`."""

from __future__ import annotations

from stoker.config.flags import Flag, NoEffect, Refused, Translated
from stoker.config.kinds import ANY, ANY_LIST, SWITCH

_ONE_PROCESS = "the server and the engine share one process"
_LOG_LINES = "logs are plain lines on stderr"
_ONE_SPAN = "--otlp-traces-endpoint gets one span for each prompt"

FOREIGN_SERVICE_FLAGS: tuple[Flag, ...] = (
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
    Refused("--tool-parser-plugin", ANY, "stoker loads no parser plugins"),
    Refused("--response-role", ANY, "replies have the role assistant", neutral="assistant"),
    Refused("--enable-force-include-usage", SWITCH, "ask for usage in stream_options"),
    Refused(
        "--chat-template-content-format",
        ANY,
        "the template itself shows whether it reads text or parts",
        neutral="auto string",
    ),
)

FOREIGN_SERVER_FLAGS: tuple[Flag, ...] = (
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
