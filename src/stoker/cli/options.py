"""The flags that belong to the command line alone."""

from __future__ import annotations

from typing import Any

from stoker.config import types
from stoker.config.settings import Settings, option
from stoker.errors import Problems


class CommonArgs(Settings):
    """The flags of every command."""

    config: str | None = option(
        types.PATH, None, "A YAML file of flags. The command line wins over it."
    )
    verbose: bool = option(types.SWITCH, False, "Log more, and show the traceback of an error.")
    help: bool = option(types.SWITCH, False, "Show the flags of the command.", also="-h")


class CompleteArgs(Settings):
    """The flags of `stoker complete`."""

    url: str | None = option(
        types.TEXT, None, "A running server. With no model to start, http://127.0.0.1:8000."
    )
    model_name: str | None = option(types.TEXT, None, "Its model. By default, the first.")
    api_key: str | None = option(types.PASSWORD, None, "Its key. By default, OPENAI_API_KEY.")
    quick: str | None = option(types.TEXT, None, "Answer this, and leave.", also="-q")
    temperature: float | None = option(
        types.number("a number from 0 to 2", lambda temperature: 0 <= temperature <= 2),
        None,
        "0 always picks the likeliest token.",
    )
    top_p: float | None = option(types.FRACTION, None, "Sample from this share of the probability.")
    top_k: int | None = option(types.integer(-1), None, "Sample from this many tokens; 0 for all.")
    repetition_penalty: float | None = option(
        types.POSITIVE, None, "Above 1, tokens already seen become less likely."
    )
    max_tokens: int | None = option(types.COUNT, None, "The longest reply.")

    __repr__ = object.__repr__  # the usual one would show the key

    @property
    def sampling(self) -> dict[str, Any]:
        """The fields of a request that the flags set."""
        names = ("temperature", "top_p", "top_k", "repetition_penalty", "max_tokens")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


class ChatArgs(CompleteArgs):
    """The flags of `stoker chat`."""

    system: str | None = option(
        types.MAYBE_EMPTY_TEXT, None, "The system prompt.", also="--system-prompt"
    )
    # Here -q is --quantization, unless there is no model to start.
    quick: str | None = option(types.TEXT, None, "Answer this, and leave. With a server, also -q.")


class BatchArgs(Settings):
    """The flags of `stoker run-batch`."""

    input_file: str = option(types.PATH, None, "The requests, one on each line.", also="-i")
    output_file: str = option(
        types.PATH, None, "The results. A run goes on from those that are there.", also="-o"
    )

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        problems = Problems()
        for flag, path in (("--input-file", self.input_file), ("--output-file", self.output_file)):
            if not path:
                problems.append(f"{flag} is required.")
            elif path.startswith(("http://", "https://")):
                problems.append(f"{flag} must be a file on this machine, not a URL.")
        problems.raise_if_any()


class DoctorArgs(Settings):
    """The flags of `stoker doctor`."""

    json: bool = option(types.SWITCH, False, "Print JSON instead of text.")


class CacheArgs(Settings):
    """The flags of `stoker cache`."""

    action: str = option(types.choice("list", "clear"), "list", "It may also stand alone.")
    kv_cache_dir: str | None = option(
        types.PATH, None, "List or clear the prompts that are kept here, and not the weights."
    )
    json: bool = option(types.SWITCH, False, "Print JSON instead of text.")


class BenchArgs(Settings):
    """The flags of `stoker bench`."""

    url: str | None = option(
        types.TEXT, None, "Load this server instead of starting one.", also="--base-url"
    )
    api: str = option(
        types.choice("completions", "chat"),
        "completions",
        "With --url: send token ids to /v1/completions, or words to /v1/chat/completions.",
    )
    api_key: str | None = option(types.MAYBE_EMPTY_TEXT, None, "With --url: the server's key.")
    requests: int = option(types.COUNT, 32, "How many requests to send.", also="--num-prompts")
    concurrency: int = option(
        types.integer(1, 4096), 16, "How many are in flight at once.", also="--max-concurrency"
    )
    prompt_tokens: int = option(
        types.COUNT, 128, "The length of each prompt's own part.", also="--random-input-len"
    )
    output_tokens: int = option(
        types.COUNT, 64, "The length of each reply.", also="--random-output-len"
    )
    prefix_tokens: int = option(
        types.integer(0), 0, "Shared tokens before each prompt.", also="--random-prefix-len"
    )
    vocab_size: int = option(types.COUNT, 30000, "Token ids in prompts stay below this.")
    seed: int | None = option(
        types.integer(0), None, "Seeds the prompts. By default they are new, to miss the cache."
    )
    timeout: float = option(
        types.TIMEOUT,
        600,
        "Seconds of silence after which a request has failed.",
    )
    json: bool = option(types.SWITCH, False, "Print JSON instead of a table.")
