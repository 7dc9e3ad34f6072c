"""The reply of Anthropic's Messages API, and its events."""

from __future__ import annotations

from stoker.server.api.common import Json
from stoker.server.api.common.blocks import BlockWriter, OutputBlock
from stoker.server.choices import Choices
from stoker.server.errors import describe

_SIGNATURE = "unsigned"  # clients drop thinking that has none, and nothing here checks one


class MessageWriter(BlockWriter):
    """Writes a message and its events."""

    call_id_prefix = "toolu_"

    def __init__(self, choices: Choices) -> None:
        super().__init__(choices)
        # The prompt's cache hits are known only then.
        self.opens_late = choices.context.args.enable_prompt_tokens_details

    def opening(self) -> list[Json]:
        message = self.whole() | {"usage": self._usage() | {"output_tokens": 0}}
        return [{"type": "message_start", "message": message}]

    def begun(self, block: OutputBlock) -> list[Json]:
        empty = _written(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": empty}]

    def grown(self, block: OutputBlock, text: str) -> list[Json]:
        if block.kind == "call":
            return [_delta(block, "input_json_delta", partial_json=text)]
        if block.kind == "reasoning":
            return [_delta(block, "thinking_delta", thinking=text)]
        return [_delta(block, "text_delta", text=text)]

    def ended(self, block: OutputBlock) -> list[Json]:
        signed = [_delta(block, "signature_delta", signature=_SIGNATURE)]
        stop = {"type": "content_block_stop", "index": block.index}
        return [*signed, stop] if block.kind == "reasoning" else [stop]

    def closing(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [last | {"weight_version": self.choices.weight_version}, {"type": "message_stop"}]

    def failed(self, error: Exception) -> list[Json]:
        return [describe(error, "/v1/messages")[1]]

    def whole(self) -> Json:
        return {
            "id": self.choices.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "weight_version": self.choices.weight_version,
            "content": [_written(block) for block in self.blocks],
            **self._stop(),
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        reason, sequence = None, None
        if self.finish_reason == "length":
            reason = "max_tokens"
        elif self.has_called:
            reason = "tool_use"
        elif isinstance(self.stop_reason, str):
            reason, sequence = "stop_sequence", self.stop_reason
        elif self.finish_reason is not None:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """With details, `input_tokens` are only those that neither leave nor enter the cache."""
        context, given = self.choices.context, self.choices.num_prompt_tokens
        usage = {"input_tokens": given, "output_tokens": self.choices.num_completion_tokens}
        if not context.args.enable_prompt_tokens_details:
            return usage
        read, written = self.choices.num_cached_tokens, self.choices.num_newly_cached_tokens
        return usage | {
            "input_tokens": given - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
        }


def _delta(block: OutputBlock, kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}


def _written(block: OutputBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments}
