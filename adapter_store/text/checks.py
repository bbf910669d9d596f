"""Tries a profile's templates and tokenizer before any executor has to. Both are a tenant's programs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from adapter_store.reading.findings import Findings, Refusal
from adapter_store.text import probes
from adapter_store.text.files import WAY_OUT, expect, reading, too_large
from adapter_store.text.folder import Template, TextFolder
from adapter_store.text.rules import is_unbounded, steps
from loradock.adapter_files import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, VOCAB_FILE
from loradock.formats.profile import MAX_PROFILE_SIZE, TextProfile, TokenizerChange
from loradock.names import quote
from loradock.sandbox import LimitReached, ProgramFailed, Sandbox
from loradock.settings import GIB, format_bytes
from loradock.text import templates

MAX_RESPONSE_TEMPLATE_SIZE = 64 << 10
MAX_TOKEN_LENGTH = 1000
MAX_ADDED_LENGTH = 500_000  # an executor's front stands still while it indexes them, about 2 s for each million
MAX_DECODER_STEPS = 8
_MAX_ITEMS = MAX_PROFILE_SIZE // len('[1,"a"],')  # more cannot fit, and would take long to encode
# Room for three copies of the largest tokenizer that the store reads.
_TOKENIZER_SECONDS = 30.0
_TOKENIZER_MEMORY = 3 * GIB


def check_size(profile: TextProfile) -> None:
    change = profile.tokenizer or TokenizerChange()
    items = len(change.added_tokens)
    if change.model:
        items += len(change.model.entries) + len(change.model.merges)
    with reading("The text profile"):
        if items > _MAX_ITEMS or len(profile.encode()) > MAX_PROFILE_SIZE:
            limit = format_bytes(MAX_PROFILE_SIZE)
            raise too_large("The text profile", f"the text files differ from the base's by over {limit}")


def check_programs(profile: TextProfile, base: TextFolder, folder: TextFolder, findings: Findings) -> None:
    known = {template.text for template in base.templates.values()}
    named_tokens = _named_tokens(profile, base)
    with Sandbox() as sandbox:
        if profile.response_template is not None:
            findings.warnings += _check_response_template(sandbox, profile.response_template)
        for name, template in folder.templates.items():
            if template.text not in known:
                findings.warnings += _check_template(sandbox, name, template, named_tokens)
        if profile.tokenizer and profile.tokenizer.rules:
            _check_rules(sandbox, profile.tokenizer.rules, base, folder)
    if profile.tokenizer:
        _check_tokenizer(profile.tokenizer, base, folder)


def takes_system_prompt(template: str, profile: TextProfile, base: TextFolder) -> bool:
    """Returns whether the template writes a system message. Some refuse one, and some leave it out."""
    try:
        with Sandbox() as sandbox:
            return bool(sandbox.call(probes.shows_system_message, template, _named_tokens(profile, base)))
    except (ProgramFailed, LimitReached):
        return False


def _named_tokens(profile: TextProfile, base: TextFolder) -> dict[str, str]:
    return {name: token for name, token in (base.named_tokens | profile.named_tokens).items() if token}


def _check_response_template(sandbox: Sandbox, template: object) -> list[str]:
    """Returns warnings. A broken one is no reason to refuse, since plain chats never use it."""
    place = f"response_template of {TOKENIZER_CONFIG_FILE}"
    with reading(place):
        size = len(json.dumps(expect(template, dict), allow_nan=False))
    if size > MAX_RESPONSE_TEMPLATE_SIZE:
        raise too_large(place, f"it is over the limit of {format_bytes(MAX_RESPONSE_TEMPLATE_SIZE)}")
    try:
        sandbox.call(probes.try_response_template, template)
    except (ProgramFailed, LimitReached) as error:
        return [
            f"The {place} cannot be used ({quote(str(error), 200)}), so chats with tools, separate reasoning or a "
            "constraint will fail. Correct it, or remove it."
        ]
    return []


def _check_template(sandbox: Sandbox, name: str, template: Template, named_tokens: dict[str, str]) -> list[str]:
    """Returns warnings."""
    what = "the chat template" if name == "default" else f"the chat template {quote(name, 64)}"
    with _refusing(template.file, "BAD_TEMPLATE", f"compiling {what}"):
        sandbox.call(templates.check_syntax, template.text)
    with _refusing(template.file, "BAD_TEMPLATE", f"on a short chat, {what}"):
        within_limit, error = sandbox.call(probes.try_template, template.text, named_tokens)
        if not within_limit:
            raise LimitReached(f"writes over {probes.MAX_RENDERED_LENGTH:,} characters")
    return [f"{template.file}: {what} refused every chat that it was tried on: {quote(error, 200)}."] if error else []


def _check_rules(sandbox: Sandbox, rules: dict[str, Any], base: TextFolder, folder: TextFolder) -> None:
    assert base.tokenizer and folder.tokenizer
    # Building a tokenizer runs its normalizer on these.
    normalized = [token.content for token in folder.tokenizer.added_tokens.values() if token.normalized]
    with _refusing(TOKENIZER_FILE, "BAD_TOKENIZER", "trying its rules"):
        sandbox.call(probes.try_rules, rules, normalized)
    # Executors decode every token as it is drawn, outside any sandbox.
    known = list(steps("decoder", (base.tokenizer.rules or {}).get("decoder")))
    decoder = list(steps("decoder", rules["decoder"]))
    if len(decoder) > MAX_DECODER_STEPS or any(is_unbounded(step) and step not in known for step in decoder):
        raise Refusal(
            TOKENIZER_FILE,
            "BAD_TOKENIZER",
            f"its decoder has over {MAX_DECODER_STEPS} steps, or one that matches a regular expression or lengthens "
            f"the text. Simplify it. {WAY_OUT}",
        )


def _check_tokenizer(change: TokenizerChange, base: TextFolder, folder: TextFolder) -> None:
    assert base.tokenizer and folder.tokenizer
    place = next((name for name in (TOKENIZER_FILE, VOCAB_FILE) if name in folder.files), "The added tokens")
    texts = [token.content for token in change.added_tokens]
    if sum(map(len, texts)) > MAX_ADDED_LENGTH:
        raise too_large(place, f"the new added tokens have over {MAX_ADDED_LENGTH:,} characters together")
    if change.model and change.model.options["type"] == "WordPiece":
        message = "its model is WordPiece, which can take minutes on one long word. Use BPE or Unigram."
        raise Refusal(place, "BAD_TOKENIZER", f"{message} {WAY_OUT}")
    if change.model:
        texts += [entry[1] for entry in change.model.entries]
    if max(map(len, texts), default=0) > MAX_TOKEN_LENGTH:
        raise too_large(place, f"a new token has over {MAX_TOKEN_LENGTH:,} characters")
    start = base.tokenizer
    if change.model is None:  # the same model, with what a base without tokenizer.json leaves unsaid
        start = replace(start, model=folder.tokenizer.model)
    own_file = str(folder.files[TOKENIZER_FILE].absolute()) if TOKENIZER_FILE in folder.files else None
    added = [asdict(token) for _, token in sorted(folder.tokenizer.added_tokens.items())]
    encoded = TextProfile(tokenizer=change).encode().decode()
    sandbox = Sandbox(_TOKENIZER_SECONDS, _TOKENIZER_MEMORY)
    with sandbox, _refusing(place, "BAD_TOKENIZER", "building the tokenizer"):
        sandbox.call(probes.try_change, start.to_json(), encoded, own_file, added)


@contextmanager
def _refusing(place: str, reason: str, action: str) -> Iterator[None]:
    try:
        yield
    except ProgramFailed as error:
        raise Refusal(place, reason, f"{action} fails: {quote(str(error), 300)}. Correct it. {WAY_OUT}") from None
    except LimitReached as error:
        raise Refusal(place, reason, f"{action} {error}. Simplify it. {WAY_OUT}") from None
