"""Turns the bodies of the routes that embed, classify and score into arguments for the client."""

import json
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator

from loradock.names import quote
from loradock_gateway import unserved
from loradock_gateway.errors import ApiError
from loradock_gateway.messages import ChatMessage, TemplateOptions, plain_messages
from loradock_gateway.parsing import Count, Items, Json, Positive, TokenIds, alternative, invalid, unsupported
from loradock_gateway.requests import CanaryFields, Priority, Truncation, as_list, check_truncation
from loradock_gateway.scoring.vectors import VectorFormat

# The call to the executor is built on the event loop, so these are checked first.
MAX_INPUTS = 2048  # the executor's limit, as is the next
MAX_TOKEN_IDS = 1 << 20
MAX_MESSAGES = 8192  # four for each input
MAX_REPEATED_CHARACTERS = 4 << 20  # of a text that goes with each input, such as a query; no call can be larger

_POOLING_TASKS = ("embed", "classify", "token_classify")
_PAIR_FIELDS = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))


class ScoringBody(CanaryFields):
    """Holds what every route that generates nothing takes."""

    LABELS: ClassVar = {"request_id"}

    model: str
    cache_salt: str | None = None
    priority: Priority = 0

    def arguments(self) -> Json:
        """Returns the arguments of the client's method, less the adapter and the canary's key."""
        return {"cache_salt": self.cache_salt, "priority": self.priority}


class _HeadBody(ScoringBody):
    NEUTRAL: ClassVar[dict[str, list[Any]]] = unserved.POOLING_FIELDS

    truncate_prompt_tokens: Truncation | None = None
    use_activation: bool | None = None
    prompt_name: str | None = None
    instruction: str | None = None

    @property
    def wants_logits(self) -> bool:
        return self.use_activation is False

    def arguments(self) -> Json:
        check_truncation(self.truncate_prompt_tokens)
        return super().arguments() | self.model_dump(include={"truncate_prompt_tokens", "prompt_name", "instruction"})

    def _check_sizes(self, param: str, count: int, repeated: Json) -> None:
        """Checks the number of inputs, and the size of the `repeated` fields, which go with each input."""
        if not 1 <= count <= MAX_INPUTS:
            raise invalid(param, f"A request takes from 1 to {MAX_INPUTS:,} inputs, and {param} has {count:,}.")
        for name, text in (repeated | {"instruction": self.instruction or ""}).items():
            if len(text) * count > MAX_REPEATED_CHARACTERS:
                message = f"{name} goes with each input, which makes over {MAX_REPEATED_CHARACTERS:,} characters."
                raise invalid(name, f"{message} Shorten it, or send fewer inputs at once.")


def _input_form(given: Any) -> str:
    """Tells the forms of `input` apart by their first item."""
    match given:
        case [[dict(), *_], *_]:
            return "[chats]"
        case [dict(), *_]:
            return "[chat]"
        case [list(), *_]:
            return "[id lists]"
        case [int(), *_]:
            return "[ids]"
    return "[texts]"


def _messages_form(given: Any) -> str:
    return "[chats]" if _input_form(given) in ("[chats]", "[id lists]") else "[chat]"


_Texts = Annotated[Items[str], BeforeValidator(as_list)]
_Chat = Annotated[Items[ChatMessage], alternative("chat")]
_Chats = Annotated[Items[Items[ChatMessage]], alternative("chats")]
_Input = Annotated[
    Annotated[_Texts, alternative("texts")]
    | Annotated[TokenIds, alternative("ids")]
    | Annotated[Items[TokenIds], alternative("id lists")]
    | _Chat
    | _Chats,
    Discriminator(_input_form),
]


class ClassifyBody(_HeadBody, TemplateOptions):
    """Holds texts, token ids or chats, each of which is read by itself."""

    input: _Input | None = None
    messages: Annotated[_Chat | _Chats, Discriminator(_messages_form)] | None = None
    add_special_tokens: bool | None = None

    def arguments(self) -> Json:
        if self.input is not None and self.messages is not None:
            raise invalid("messages", "Give either input or messages.")
        param, given = ("input", self.input) if self.messages is None else ("messages", self.messages)
        if given is None:
            raise _missing("input", "Give input or messages.")
        is_one = bool(given) and isinstance(given[0], int | ChatMessage)
        inputs: list[Any] = [given] if is_one else list(given)
        variables = json.dumps(self.chat_template_kwargs, ensure_ascii=False)
        self._check_sizes(param, len(inputs), {"chat_template_kwargs": variables})
        arguments = super().arguments() | {"add_special_tokens": self.add_special_tokens}
        if isinstance(inputs[0], list) and inputs[0] and isinstance(inputs[0][0], ChatMessage):
            _check_total(param, inputs, MAX_MESSAGES, "messages")
            chats = [plain_messages(chat, param if is_one else f"{param}[{n}]") for n, chat in enumerate(inputs)]
            return arguments | self.template_arguments() | {"prompt": chats}
        if isinstance(inputs[0], list):
            _check_total(param, inputs, MAX_TOKEN_IDS, "token ids")
        for name, value in self.template_arguments().items():
            if value:
                raise invalid(name, f"{name} needs chat messages as the input.")
        return arguments | {"prompt": inputs}


class EmbeddingsBody(ClassifyBody):
    dimensions: Positive | None = None
    normalize: bool | None = None  # vLLM's older name for `use_activation`
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"

    def embed_arguments(self) -> Json:
        """Returns the arguments that only `AsyncClient.embed` takes."""
        if {self.normalize, self.use_activation} == {True, False}:
            raise invalid("normalize", "normalize and use_activation differ. Give one.")
        normalize = self.use_activation if self.normalize is None else self.normalize
        return {"dimensions": self.dimensions, "normalize": normalize}

    def vector_format(self) -> VectorFormat:
        if self.encoding_format == "float":
            for name in ("embed_dtype", "endianness"):
                if getattr(self, name) != getattr(VectorFormat(), name):
                    raise invalid(name, f"{name} needs the encoding_format base64.")
        return VectorFormat(self.encoding_format, self.embed_dtype, self.endianness)


class OpenAiEmbeddingsBody(EmbeddingsBody):
    def arguments(self) -> Json:
        """Refuses token ids. OpenAI's clients send those of OpenAI's tokenizer, which here would spell another text."""
        match self.input:
            case [int(), *_] | [[int(), *_], *_]:
                raise invalid(
                    "input",
                    "input has token ids, which may be those of OpenAI's tokenizer. Send text: in LangChain, set "
                    "check_embedding_ctx_length=False. Send ids of the adapter's own tokenizer to /pooling.",
                )
        return super().arguments()


class PoolingBody(EmbeddingsBody):
    task: str | None = None

    def arguments(self) -> Json:
        if self.task is not None and self.task not in _POOLING_TASKS:
            message = f"The task {quote(self.task)} is not served. The tasks are {', '.join(_POOLING_TASKS)}."
            raise ApiError(400, message, "unsupported_value", "task")
        return super().arguments()

    def check_for_classifier(self) -> None:
        for name in ("dimensions", "normalize"):
            if getattr(self, name) is not None:
                raise unsupported(name, "Only the task embed takes it.")


class _PairsBody(_HeadBody):
    NEUTRAL: ClassVar = _HeadBody.NEUTRAL | {"chat_template_kwargs": [{}]}

    @abstractmethod
    def _sides(self) -> tuple[str, str]:
        """Returns the names of the fields that have the queries and the documents."""

    def arguments(self) -> Json:
        first, second = self._sides()
        queries, documents = as_list(getattr(self, first)), getattr(self, second)
        self._check_sizes(second, len(documents), {first: queries[0]} if len(queries) == 1 else {})
        if len(queries) not in (1, len(documents)):
            raise invalid(first, f"{first} must have one text, or one for each of the {len(documents)} in {second}.")
        query = queries[0] if len(queries) == 1 else queries
        return super().arguments() | {"query": query, "documents": documents, "logits": self.wants_logits}


class ScoreBody(_PairsBody):
    """Holds pairs of texts, under any of the names that vLLM has for their two sides."""

    queries: _Texts | None = None
    documents: _Texts | None = None
    items: _Texts | None = None
    text_1: _Texts | None = None
    text_2: _Texts | None = None
    data_1: _Texts | None = None
    data_2: _Texts | None = None

    def _sides(self) -> tuple[str, str]:
        given = {name for pair in _PAIR_FIELDS for name in pair if getattr(self, name) is not None}
        for pair in _PAIR_FIELDS:
            if given == set(pair):
                return pair
        pairs = "; ".join(" and ".join(pair) for pair in _PAIR_FIELDS)
        raise _missing("queries", f"Give exactly one of these pairs of fields: {pairs}.")


class RerankBody(_PairsBody):
    query: str
    documents: _Texts
    top_n: Count = 0  # 0 is all
    return_documents: bool = True  # Cohere's and Jina's clients send it

    def _sides(self) -> tuple[str, str]:
        return "query", "documents"


def _check_total(param: str, inputs: list[Any], limit: int, noun: str) -> None:
    if sum(map(len, inputs)) > limit:
        raise invalid(param, f"{param} has over {limit:,} {noun} in all. Send them in several requests.")


def _missing(param: str, message: str) -> ApiError:
    return ApiError(400, message, "missing_required_parameter", param)
