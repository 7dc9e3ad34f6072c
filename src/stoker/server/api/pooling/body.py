"""The fields that the pooling routes share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from stoker.llm.arguments import media_options
from stoker.llm.pooling.inputs import TextOptions
from stoker.pooling_params import PoolingParams
from stoker.server.admission import MAX_SEQUENCES
from stoker.server.api.common.sampling import joint_salt, one_value
from stoker.server.http.body import Body, Label

Texts = Annotated[list[str], msgspec.Meta(max_length=MAX_SEQUENCES)]
Count = Annotated[int, msgspec.Meta(ge=0)]


class PoolingBody(Body, kw_only=True):
    """What any request for vectors or scores may say."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("chat_template", "lora_path", "rank_fields", "late_chunking_params"), ()),
        # Cohere's, Voyage's and Jina's
        **dict.fromkeys(("max_chunks_per_doc", "relevant_spans"), ()),
        **dict.fromkeys(("output_dtype", "embedding_type"), ("float", ["float"])),
        "late_chunking": (False,),
        # SGLang's
        **dict.fromkeys(("instruct", "label_token_ids", "score_extraction_token"), ()),
        **dict.fromkeys(("embed_override_token_id", "embed_overrides"), ()),
        **dict.fromkeys(("query_embed_overrides", "item_embed_overrides"), ()),
        **dict.fromkeys(("apply_softmax", "item_first", "return_token_logprobs"), (False,)),
        "return_pooled_hidden_states": (False,),
        "temperature": (1,),
    }
    harmless: ClassVar[frozenset[str]] = frozenset(("user", "rid"))
    activations: ClassVar[tuple[str, ...]] = ("use_activation", "activation")  # spellings of one

    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    padding: Literal["max_length", "do_not_pad"] | None = None
    prompt_name: Label | None = None
    add_special_tokens: bool | None = None  # by default, true for texts and false for messages
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, dict[str, Any]] | None = None
    dimensions: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    priority: int = 0
    cache_salt: Label | None = None
    extra_key: Label | None = None
    request_id: Label | None = None

    def params(self) -> PoolingParams:
        return PoolingParams(
            dimensions=self.dimensions,
            use_activation=one_value({x: getattr(self, x) for x in self.activations})[1],
            normalize=self.normalize,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            prompt_name=self.prompt_name,
        )

    def options(self, *, is_rendered: bool = False) -> TextOptions:
        options = TextOptions(
            self.add_special_tokens,
            self.chat_template_kwargs or {},
            is_rendered,
            pad_to=-1 if self.padding == "max_length" else None,
            cache_salt=joint_salt(self.cache_salt, self.extra_key),
        )
        if not self.has_media:
            return options
        media = media_options(self.media_io_kwargs, self.mm_processor_kwargs)
        return replace(options, mm_processor_kwargs=media)
