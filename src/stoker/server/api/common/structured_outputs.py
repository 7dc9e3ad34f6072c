"""The many fields by which clients ask for structured output."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import msgspec

from stoker.errors import RequestError
from stoker.sampling_params import StructuredOutputsParams
from stoker.server.api.common.sampling import SamplingFields
from stoker.server.http.body import BaseBody

Schema = dict[str, Any] | str

# Fields of vLLM's earlier releases, SGLang and llama.cpp, each of which holds one kind.
_SHORTHANDS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "structural_tag": "structural_tag",
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "grammar": "grammar",
}


class NamedSchema(msgspec.Struct):
    """The `json_schema` of a `response_format`."""

    schema: dict[str, Any]
    description: str | None = None


class ResponseFormat(msgspec.Struct):
    """OpenAI's field, with what vLLM and llama.cpp have added to it."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"] | None = None
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp's clients put it
    format: dict[str, Any] | None = None  # of a structural tag, or else the next two
    structures: list[Any] | None = None
    triggers: list[Any] | None = None

    def fields(self) -> dict[str, Any]:
        schema = self.schema if self.json_schema is None else self.json_schema.schema
        if self.type == "structural_tag":
            parts = {
                "format": self.format,
                "structures": self.structures,
                "triggers": self.triggers,
            }
            return {"structural_tag": {key: x for key, x in parts.items() if x is not None}}
        if schema is not None and self.type in ("json_object", "json_schema"):
            return {"json": schema}
        if schema is not None or self.type == "json_schema":
            raise RequestError(
                "response_format needs both the type json_schema and json_schema.schema.",
                "response_format",
            )
        return {"json_object": True} if self.type == "json_object" else {}


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's field. A misspelt key would leave the output free, so it is refused."""

    json: Schema | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Schema | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    disable_fallback: bool | None = None


class StructureFields(SamplingFields, BaseBody, kw_only=True):
    """A body with the sampling fields, and each field that may ask for structured output."""

    keeps_nulls: ClassVar[frozenset[str]] = frozenset(
        ("response_format", "structured_outputs", "guided_json", "json_schema", "structural_tag")
    )

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    structural_tag: Schema | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None

    @property
    def compiles(self) -> bool:
        return bool(self._asked()[0])

    def structure(self) -> tuple[str, StructuredOutputsParams] | None:
        """What is asked for, if anything, and the name of the field that asks."""
        kinds, options = self._asked()
        if not kinds:
            return None
        (name, kind), *others = kinds.items()
        if others:
            raise RequestError(f"{' and '.join(kinds)} cannot be combined; give one.", name)
        try:
            return name, StructuredOutputsParams(**kind, **options)
        except RequestError as error:
            raise RequestError(str(error), name) from None

    def _asked(self) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
        """Keywords of `StructuredOutputsParams`: the kinds by field, and the options."""
        kinds = {
            name: {kind: value}
            for name, kind in _SHORTHANDS.items()
            if (value := getattr(self, name)) not in (None, "")
        }
        options = {"whitespace_pattern": self.guided_whitespace_pattern}
        if self.response_format is not None:
            kinds["response_format"] = self.response_format.fields()
        if self.structured_outputs is not None:
            for key, value in msgspec.structs.asdict(self.structured_outputs).items():
                if value is not None and value is not False:
                    is_option = key.startswith(("disable_", "whitespace_"))
                    place = options if is_option else kinds.setdefault("structured_outputs", {})
                    place[key] = value
        return {name: kind for name, kind in kinds.items() if kind}, options
