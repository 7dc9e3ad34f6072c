"""Flags of the vLLM and SGLang servers that are not fields of `ServerArgs`."""

from __future__ import annotations

from stoker.settings.flags import Flag, NoEffect, Refused, Translated
from stoker.settings.kinds import ANY, ANY_LIST, SWITCH

NO_KEYS = "stoker checks no keys, so put a proxy that does in front of it"
_NO_TLS = "stoker speaks plain HTTP, so let a proxy in front of it handle TLS"
_NO_CORS = "stoker sends no CORS headers, so pages from other origins cannot call it"
_NO_TOOLS = "stoker does not parse tool calls"
_NO_LORA = "stoker does not load LoRA adapters, so merge the adapter into the model"
_ONE_PROCESS = "the server and the engine share one process"
_LOG_LINES = "logs are plain lines on stderr"

FOREIGN_SERVER_FLAGS: tuple[Flag, ...] = (
    Translated(
        "--disable-log-requests",
        SWITCH,
        "--no-enable-log-requests",
        lambda off: {"enable_log_requests": not off},
    ),
    NoEffect("--allowed-origins", ANY, _NO_CORS),
    NoEffect("--allowed-methods", ANY, _NO_CORS),
    NoEffect("--allowed-headers", ANY, _NO_CORS),
    NoEffect("--allow-credentials", SWITCH, _NO_CORS),
    NoEffect("--enable-metrics", SWITCH, "/metrics is always on", neutral="true"),
    NoEffect("--api-server-count -asc", ANY, _ONE_PROCESS, neutral="1"),
    NoEffect("--disable-frontend-multiprocessing", SWITCH, _ONE_PROCESS, neutral="true false"),
    NoEffect("--disable-fastapi-docs", SWITCH, "there are no such pages", neutral="true false"),
    NoEffect("--skip-server-warmup", SWITCH, "there is no warm-up", neutral="true false"),
    NoEffect("--disable-uvicorn-access-log", SWITCH, "--uvicorn-log-level decides what is logged"),
    NoEffect("--max-log-len", ANY, _LOG_LINES),
    NoEffect("--log-config-file", ANY, _LOG_LINES),
    NoEffect("--enable-log-outputs", SWITCH, "replies are never logged"),
    NoEffect("--enable-request-id-headers", SWITCH, "the id of a request is in the reply's body"),
    NoEffect("--enable-server-load-tracking", SWITCH, "/metrics reports the load"),
    NoEffect("--root-path", ANY, "routes start at /, so let the proxy strip its prefix", "/"),
    NoEffect("--decode-log-interval", ANY, "/metrics reports the load"),
    Refused("--api-key", ANY_LIST, NO_KEYS),
    Refused("--admin-api-key", ANY_LIST, NO_KEYS),
    Refused("--ssl-keyfile", ANY, _NO_TLS),
    Refused("--ssl-certfile", ANY, _NO_TLS),
    Refused("--ssl-ca-certs", ANY, _NO_TLS),
    Refused("--ssl-cert-reqs", ANY, _NO_TLS, neutral="0"),
    Refused("--enable-ssl-refresh", SWITCH, _NO_TLS),
    Refused("--uds", ANY, "stoker listens on TCP only"),
    Refused("--middleware", ANY, "stoker loads no middleware"),
    Refused("--enable-auto-tool-choice", SWITCH, _NO_TOOLS),
    Refused("--tool-call-parser", ANY, _NO_TOOLS),
    Refused("--tool-parser-plugin", ANY, _NO_TOOLS),
    Refused("--lora-modules --lora-paths", ANY_LIST, _NO_LORA),
    Refused("--response-role", ANY, "replies have the role assistant", neutral="assistant"),
    Refused("--enable-force-include-usage", SWITCH, "ask for usage in stream_options"),
    Refused(
        "--chat-template-content-format",
        ANY,
        "the template gets the text of each message as a string",
        neutral="auto string",
    ),
)
