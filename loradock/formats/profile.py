"""Defines the text profile: how an adapter's text handling differs from its base's. See docs/storage.md."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from loradock.errors import DataLoss, FailedPrecondition
from loradock.formats.task_head import TaskHead
from loradock.settings import MIB

FORMAT_VERSION = 1
ACTIVATED_VERSION = 2  # format 1 and `invocation_tokens`, so that a release without them names the cause
SYSTEM_PROMPT_VERSION = 3  # format 2 and `system_prompt`
TASK_HEAD_VERSION = 4  # format 3 and `task_head`
IMAGES_VERSION = 5  # format 4, `image_settings` and `tower_fingerprint`
MAX_PROFILE_SIZE = 3 * MIB  # it travels in one gRPC message
RULES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


@dataclass(frozen=True)
class AddedToken:
    """Describes an added token, as tokenizer.json does."""

    id: int
    content: str
    special: bool = False
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


@dataclass(frozen=True)
class ModelChange:
    """Describes a change to the `model` of tokenizer.json: its vocabulary, without added tokens, and its merges."""

    size: int
    entries: list[list[Any]]  # [id, token] for each id that differs from the base's; for Unigram, [id, token, score]
    kept_merges: int  # of the base's, from the first on
    merges: list[list[str]]  # those that follow
    options: dict[str, Any]  # all of its other keys, with `type`


@dataclass(frozen=True)
class TokenizerChange:
    added_tokens: tuple[AddedToken, ...] = ()  # those that are new, or differ from the base's of the same id
    removed_token_ids: tuple[int, ...] = ()  # the base's added tokens that it lacks
    rules: dict[str, Any] | None = None  # all of RULES, as in tokenizer.json, if any differs
    model: ModelChange | None = None


@dataclass(frozen=True)
class TextProfile:
    """Lists what differs from the base. A field that is empty or None means the same as the base's."""

    chat_templates: dict[str, str] = field(default_factory=dict)  # by name, such as `default`; all of the base's go
    named_tokens: dict[str, str | None] = field(default_factory=dict)  # such as `eos_token`; None unsets the base's
    # In place of those that the base's configs list. The token named `eos_token` always ends an answer too.
    end_token_ids: tuple[int, ...] | None = None
    sampling: dict[str, Any] | None = None  # in place of the base's; see `GenerationConfig.sampling`
    response_template: dict[str, Any] | None = None
    tokenizer: TokenizerChange | None = None
    trained_token_ids: tuple[int, ...] = ()  # special tokens of the base that trainable_token_indices lists
    vocab_size: int | None = None  # rows of the embedding and the head
    ids_without_rows: tuple[int, ...] = ()  # beyond the base's and within `vocab_size`, but with no embedding
    invocation_tokens: tuple[int, ...] = ()  # an Activated LoRA applies from where a prompt last has these
    system_prompt: str | None = None  # for a chat that has no system message
    task_head: TaskHead | None = None  # of an adapter that classifies or embeds, and so generates no text
    image_settings: dict[str, Any] = field(default_factory=dict)  # of the image processor, each in place of the base's
    tower_fingerprint: str = ""  # of the vision tower that it changes

    def __bool__(self) -> bool:
        return self != TextProfile()

    def encode(self) -> bytes:
        """Returns the same bytes for equal profiles. Defaults are left out, so a later field changes no digest."""
        defaults = asdict(TextProfile())
        fields = {name: value for name, value in asdict(self).items() if value != defaults[name]}
        # The order of a response template's fields decides ties between them.
        if self.response_template is not None:
            fields["response_template"] = json.dumps(self.response_template)
        version = ACTIVATED_VERSION if self.invocation_tokens else FORMAT_VERSION
        if self.system_prompt is not None:
            version = SYSTEM_PROMPT_VERSION
        if self.task_head is not None:
            fields["task_head"] = self.task_head.to_fields()
            version = TASK_HEAD_VERSION
        if self.image_settings or self.tower_fingerprint:
            version = IMAGES_VERSION
        return json.dumps({"version": version, **fields}, sort_keys=True, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> "TextProfile":
        try:
            fields = json.loads(data)
            version = fields.pop("version")
            if version not in range(FORMAT_VERSION, IMAGES_VERSION + 1):
                raise FailedPrecondition(
                    f"The adapter's text profile has format {version!r}, and this release reads up to format "
                    f"{IMAGES_VERSION}. Upgrade loradock.",
                    "NEWER_FORMAT",
                )
            for name in fields.keys() & {"end_token_ids", "trained_token_ids", "ids_without_rows", "invocation_tokens"}:
                fields[name] = tuple(fields[name])
            if "response_template" in fields:
                fields["response_template"] = json.loads(fields["response_template"])
            if "tokenizer" in fields:
                fields["tokenizer"] = _tokenizer_change(fields["tokenizer"])
            if "task_head" in fields:
                fields["task_head"] = TaskHead.from_fields(fields["task_head"])
            return cls(**fields)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise DataLoss(f"The adapter's text profile is damaged: {error!r}.") from error


def profile_digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _tokenizer_change(fields: dict[str, Any]) -> TokenizerChange:
    return TokenizerChange(
        added_tokens=tuple(AddedToken(**token) for token in fields["added_tokens"]),
        removed_token_ids=tuple(fields["removed_token_ids"]),
        rules=fields["rules"],
        model=ModelChange(**fields["model"]) if fields["model"] else None,
    )
