"""The formats of which a structural tag is made, under xgrammar's names."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec

Text = Annotated[str, msgspec.Meta(min_length=1)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
TokenName = int | str  # its id or its spelling
Schema = bool | dict[str, Any]
_SOME = msgspec.Meta(min_length=1)


class _Format(msgspec.Struct, forbid_unknown_fields=True):
    """A key that is not known here might bind the output, so it is refused."""


class ConstString(_Format, tag="const_string"):
    value: str


class JsonSchema(_Format, tag="json_schema"):
    json_schema: Schema
    style: str = "json"
    any_order: bool = False
    max_whitespace_cnt: Count | None = None
    excludes: tuple[Text, ...] = ()


class Regex(_Format, tag="regex"):
    pattern: str


class Gbnf(_Format, tag="grammar"):
    grammar: str
    syntax: Literal["ebnf"] = "ebnf"


class AnyText(_Format, tag="any_text"):
    excludes: tuple[Text, ...] = ()
    max_chars: Count | None = None
    max_tokens: Count | None = None


class Token(_Format, tag="token"):
    token: TokenName


class AnyTokens(_Format, tag="any_tokens"):
    exclude_tokens: tuple[TokenName, ...] = ()
    max_tokens: Count | None = None


class Series(_Format, tag="sequence"):
    elements: Annotated[list[Format], _SOME]


class Or(_Format, tag="or"):
    elements: Annotated[list[Format], _SOME]


class Maybe(_Format, tag="optional"):
    content: Format


class Plus(_Format, tag="plus"):
    content: Format


class Star(_Format, tag="star"):
    content: Format


class Repeat(_Format, tag="repeat"):
    content: Format
    min: Count
    max: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]  # -1 is no limit


class Tag(_Format, tag="tag"):
    begin: str | Token
    content: Format
    end: str | Annotated[list[str], _SOME] | Token


class _Tags(_Format, kw_only=True):
    tags: Annotated[list[Tag], _SOME]
    at_least_one: bool = False
    stop_after_first: bool = False


class TagsWithSeparator(_Tags, tag="tags_with_separator"):
    separator: str


class TriggeredTags(_Tags, tag="triggered_tags"):
    triggers: Annotated[list[Text], _SOME]
    excludes: tuple[Text, ...] = ()


class TokenTriggeredTags(_Tags, tag="token_triggered_tags"):
    trigger_tokens: Annotated[list[TokenName], _SOME]
    exclude_tokens: tuple[TokenName, ...] = ()


class Dispatch(_Format, tag="dispatch"):
    rules: Annotated[list[tuple[Text, Format]], _SOME]
    loop: bool = True
    excludes: tuple[Text, ...] = ()


class TokenDispatch(_Format, tag="token_dispatch"):
    rules: Annotated[list[tuple[TokenName, Format]], _SOME]
    loop: bool = True
    exclude_tokens: tuple[TokenName, ...] = ()


Format = (
    (ConstString | JsonSchema | Regex | Gbnf | AnyText | Token | AnyTokens)
    | (Series | Or | Maybe | Plus | Star | Repeat)
    | (Tag | TagsWithSeparator | TriggeredTags | TokenTriggeredTags | Dispatch | TokenDispatch)
)


class _Whole(_Format):
    format: Format
    type: Literal["structural_tag"] = "structural_tag"


def read_format(given: Any) -> Format:
    """Of a structural tag in either of its two forms. Raises `ValueError`."""
    match given:
        case {"format": _}:
            try:
                return msgspec.convert(given, _Whole).format
            except msgspec.ValidationError as error:
                raise ValueError(f"{error!s:.400}".replace("Invalid", "unsupported", 1)) from None
        case {"structures": [_, *_] as parts, "triggers": [_, *_] as triggers} if all(
            isinstance(each, str) and each for each in triggers
        ):
            return TriggeredTags(tags=[*map(_structure, parts)], triggers=list(triggers))
    raise ValueError("it needs a format, or lists of structures and triggers")


def _structure(given: Any) -> Tag:
    match given:
        case {"begin": str(begin), "schema": schema, "end": str(end)}:
            return Tag(begin, JsonSchema(schema), end)
    raise ValueError("each structure needs a begin, a schema and an end")
