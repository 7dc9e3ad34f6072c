"""The settings of the HTTP server."""

# ruff: noqa: RUF009 (`option` makes a dataclass field)
from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from stoker.errors import StartError
from stoker.settings import kinds
from stoker.settings.flags import Settings, option
from stoker.settings.foreign_server import FOREIGN_SERVER_FLAGS, NO_KEYS


@dataclass(frozen=True, init=False)
class ServerArgs(Settings):
    """Checked on creation: raises `StartError`."""

    foreign = FOREIGN_SERVER_FLAGS

    host: str = option(kinds.TEXT, "127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
    port: int = option(kinds.integer(0, 65535), 8000, "The port to listen on; 0 for any free one.")
    served_model_name: list[str] = option(
        kinds.NAMES, list, "Names that requests may use; replies use the first. By default, MODEL."
    )
    enable_prompt_tokens_details: bool = option(
        kinds.SWITCH, False, "Report cached tokens in usage.", also="--enable-cache-report"
    )
    trust_request_chat_template: bool = option(
        kinds.SWITCH, False, "Let a request bring its own chat template."
    )
    return_tokens_as_token_ids: bool = option(
        kinds.SWITCH, False, "Write the tokens in logprobs as token_id:N."
    )
    enable_log_requests: bool = option(
        kinds.SWITCH, False, "Log a line for each request.", also="--log-requests"
    )
    uvicorn_log_level: str = option(
        kinds.choice("critical", "error", "warning", "info", "debug", "trace", warn="warning"),
        "warning",
        "How much the HTTP layer logs.",
        also="--log-level --log-level-http",
    )

    def __init__(self, **keywords: Any) -> None:
        if os.environ.get("VLLM_API_KEY"):
            raise StartError(f"VLLM_API_KEY is set, but is not supported: {NO_KEYS}.")
        super().__init__(**keywords)
