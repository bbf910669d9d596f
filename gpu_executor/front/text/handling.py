"""Says how text is handled for the base or for one adapter, and how a text profile changes that."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gpu_executor.front.structure.formats import ResponseFormat, call_format, find_format, shows_channels
from gpu_executor.front.text.control_tokens import ControlTokens
from gpu_executor.front.text.dialects import tokens_written_for
from gpu_executor.front.text.tokenizer import Tokenizer
from loradock.errors import InvalidArgument
from loradock.formats.profile import TextProfile

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
# A template may put these together from a message's role, so that their text is nowhere in it.
_ROLE_TOKEN = re.compile(rf"[\W_]+({'|'.join(ROLES)})[\W_]+", re.IGNORECASE)
# Templates look for these in earlier answers, and prompts describe them. Unless they are special, they forge no turn.
_ANSWER_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# A few of these rules take linear time, and lengthen a text by a small factor at most.
_BOUNDED_STEPS = ("ByteLevel", "Digits", "Lowercase", "Metaspace", "NFC", "NFD", "NFKC", "NFKD", "Whitespace")
_FEW_STEPS = 3


@dataclass(frozen=True)
class TextHandling:
    tokenizer: Tokenizer | None  # None for a model that is served in token ids only
    vocab_size: int
    chat_templates: dict[str, str] = field(default_factory=dict)
    named_tokens: dict[str, str] = field(default_factory=dict)
    listed_end_ids: tuple[int, ...] = ()  # by the configs
    sampling: dict[str, Any] = field(default_factory=dict)
    response_template: dict[str, Any] | None = None
    fallback_format: str = "auto"  # of tool calls, where the templates show none
    image_token_ids: tuple[int, ...] = ()
    # For an adapter: the base's handling, and the profile, which may be empty.
    base: "TextHandling | None" = None
    profile: TextProfile = field(default_factory=TextProfile)
    _formats: dict[bool, ResponseFormat] = field(default_factory=dict, init=False)

    def with_profile(self, profile: TextProfile, tokenizer: Tokenizer | None) -> "TextHandling":
        """Returns an adapter's handling. `tokenizer` is the base's with the profile's change."""
        named = self.named_tokens | profile.named_tokens
        return replace(
            self,
            tokenizer=tokenizer,
            vocab_size=profile.vocab_size or self.vocab_size,
            chat_templates=profile.chat_templates or self.chat_templates,
            named_tokens={name: text for name, text in named.items() if text is not None},
            listed_end_ids=self.listed_end_ids if profile.end_token_ids is None else profile.end_token_ids,
            sampling=self.sampling if profile.sampling is None else profile.sampling,
            response_template=profile.response_template or (None if profile.chat_templates else self.response_template),
            base=self,
            profile=profile,
        )

    def need_tokenizer(self, feature: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidArgument(
                f"This model has no tokenizer, so it cannot take {feature}. Use token ids.", "NO_TOKENIZER"
            )
        return self.tokenizer

    def chat_template(self, has_tools: bool) -> str:
        """Returns the template that transformers would choose."""
        template = self.chat_templates.get("tool_use") if has_tools else None
        template = template or self.chat_templates.get("default")
        if not template:
            raise InvalidArgument(
                "This model has no chat template. Send a prompt instead, or start the executor with --chat-template.",
                "NO_CHAT_TEMPLATE",
            )
        return template

    def response_format(self, has_tools: bool) -> ResponseFormat:
        if has_tools not in self._formats:
            template = self.chat_template(has_tools)
            trusted = self.profile.response_template is None
            self._formats[has_tools] = find_format(template, self.response_template, self.fallback_format, trusted)
        return self._formats[has_tools]

    def has_channels(self, has_tools: bool) -> bool:
        """Returns whether answers have headers.

        Every chat asks, so it skips the response template, which may be slow.
        """
        return shows_channels(self.chat_template(has_tools), self.fallback_format)

    @cached_property
    def unbounded_rules(self) -> dict[str, Any] | None:
        """Returns the adapter's rules, if they are many or have patterns of its own. Those can take any time."""
        change = self.profile.tokenizer
        if change is None or change.rules is None:
            return None
        assert self.base
        known = self.base._encoding_steps
        steps = self._encoding_steps
        own = [step for step in steps if step not in known]
        are_few = len(own) <= _FEW_STEPS and len(steps) <= len(known) + _FEW_STEPS
        are_bounded = all(step["type"] in _BOUNDED_STEPS for step in own)
        return None if are_few and are_bounded else change.rules

    @cached_property
    def can_count_in_pieces(self) -> bool:
        """Says whether a text can be counted in pieces. A pattern that removes text may span any number of them."""
        if self.base is None or self.unbounded_rules is None:
            return True
        return not any(
            _removes_by_pattern(step) for step in self._encoding_steps if step not in self.base._encoding_steps
        )

    @cached_property
    def _encoding_steps(self) -> list[dict[str, Any]]:
        assert self.tokenizer
        return [*self.tokenizer.steps("normalizer"), *self.tokenizer.steps("pre_tokenizer")]

    @cached_property
    def end_token_ids(self) -> frozenset[int]:
        ids = {*self.listed_end_ids, self._named_id("eos_token"), *self._format_end_ids()}
        return frozenset(id for id in ids if id is not None and id < self.vocab_size)

    @cached_property
    def hidden_ids(self) -> frozenset[int]:
        """Returns the special tokens that are left out of an answer. An adapter may be trained to use any other."""
        if self.tokenizer is None:
            return frozenset()
        if self.base is None:
            return self.tokenizer.special_ids
        return self.tokenizer.special_ids & self._structure_ids

    @cached_property
    def control_tokens(self) -> ControlTokens:
        """Returns the tokens that only a template may write."""
        tokenizer = self.need_tokenizer("chat")
        trained = tokenizer.own_ids | set(self.profile.trained_token_ids)
        tags = {tokenizer.added_ids.get(tag) for tag in _ANSWER_TAGS} - tokenizer.special_ids
        ids = (tokenizer.special_ids - trained | self._structure_ids) - tags
        return ControlTokens(tokenizer, ids, "\0".join(self.chat_templates.values()))

    @cached_property
    def own_tokens(self) -> tuple[tuple[int, bytes], ...]:
        """Returns the tokens that the adapter adds or changes, as `Constraint` takes them."""
        tokenizer = self.need_tokenizer("constraints")
        ids = sorted(id for id in tokenizer.own_ids if id < self.vocab_size)
        return tuple((id, b"" if id in tokenizer.special_ids else tokenizer.piece_bytes(id)) for id in ids)

    @cached_property
    def _structure_ids(self) -> frozenset[int]:
        """Returns the added tokens that mark turns and endings, to this model or to its base."""
        assert self.tokenizer
        templates = "\0".join(self.chat_templates.values())
        ids = {*self.end_token_ids, *self.image_token_ids, *map(self._named_id, self.named_tokens)}
        for template in self.chat_templates.values():
            ids.update(map(self.tokenizer.added_ids.get, tokens_written_for(template)))
        for id, token in self.tokenizer.added_tokens.items():
            is_markup = token.special or not (token.content.isspace() or token.content.isalnum())
            if is_markup and (token.content in templates or _ROLE_TOKEN.fullmatch(token.content)):
                ids.add(id)
        if self.base is not None and self.base.tokenizer is not None:
            ids |= self.base._structure_ids - self.tokenizer.own_ids
        return frozenset(id for id in self.tokenizer.added_tokens if id in ids)

    def _format_end_ids(self) -> list[int | None]:
        calls = call_format(self.chat_templates.get("default", ""), self.fallback_format)
        if self.tokenizer is None or calls is None:
            return []
        return [self.tokenizer.added_ids.get(token) for token in calls.end_tokens]

    def _named_id(self, name: str) -> int | None:
        if self.tokenizer is None or name not in self.named_tokens:
            return None
        return self.tokenizer.token_to_id(self.named_tokens[name])


def _removes_by_pattern(step: dict[str, Any]) -> bool:
    return "Regex" in step.get("pattern", ()) and (step["type"] == "Replace" or step.get("behavior") == "Removed")
