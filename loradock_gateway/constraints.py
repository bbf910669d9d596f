"""Turns OpenAI's and vLLM's ways to constrain an answer into arguments for the client."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from loradock_gateway.parsing import Items, Json, Shape, invalid

FormatType = Literal["text", "json_object", "json_schema"]
SCHEMA_LABELS = {"name", "description", "strict"}  # a schema always holds, and the model is not shown it


def _as_text(schema: Any) -> Any:
    """Writes a schema as JSON once, so that the client does not do it again for each of a list of prompts."""
    return json.dumps(schema, ensure_ascii=False, allow_nan=False) if isinstance(schema, dict) else schema


Schema = Annotated[str, BeforeValidator(_as_text)]


def format_constraint(param: str, kind: FormatType, schema: str | None) -> Json:
    if (kind == "json_schema") != (schema is not None):
        raise invalid(param, f"{param}: the type json_schema needs a schema, and no other type takes one.")
    if kind == "text":
        return {}
    return {"json_object": True} if kind == "json_object" else {"json_schema": schema}


class _NamedSchema(Shape):
    LABELS: ClassVar = SCHEMA_LABELS

    text: Schema = Field(alias="schema")


class ResponseFormatField(Shape):
    type: FormatType
    json_schema: _NamedSchema | None = None

    def constraint(self) -> Json:
        return format_constraint("response_format", self.type, self.json_schema.text if self.json_schema else None)


class _StructuredOutputs(Shape):
    NEUTRAL: ClassVar = {
        "disable_fallback": [False, True],
        "disable_any_whitespace": [False],
        "disable_additional_properties": [False],
    }

    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class ConstraintFields(Shape):
    structured_outputs: _StructuredOutputs = Field(default_factory=lambda: _StructuredOutputs.model_validate({}))
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    def constraint(self, format_param: str, from_format: Json) -> Json:
        """Returns the one constraint that was asked for, here or by OpenAI's own field."""
        outputs = self.structured_outputs
        spellings = [
            *((format_param, kind, value) for kind, value in from_format.items()),
            ("structured_outputs.json", "json_schema", outputs.json_schema),
            ("structured_outputs.json_object", "json_object", outputs.json_object or None),
            ("structured_outputs.regex", "regex", outputs.regex),
            ("structured_outputs.choice", "choices", outputs.choice),
            ("structured_outputs.grammar", "grammar", outputs.grammar),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choices", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
        ]
        given = {param: {kind: value} for param, kind, value in spellings if value is not None}
        if len(given) > 1:
            raise invalid(list(given)[1], f"An answer has one constraint, not {' and '.join(given)}.")
        return next(iter(given.values()), {})
