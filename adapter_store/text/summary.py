"""Says what a profile changes, in a few short lines. A manifest holds them for each version, so they are bounded."""

from collections.abc import Iterable, Iterator

from adapter_store.reading.findings import some
from loradock.formats.profile import TextProfile, TokenizerChange
from loradock.formats.task_head import TaskHead
from loradock.names import quote

MAX_LINE_BYTES = 160
_SHOWN = 4


def text_changes(profile: TextProfile, base_vocab_size: int) -> tuple[str, ...]:
    return tuple(_shortened(line) for line in _lines(profile, base_vocab_size))


def ids(token_ids: Iterable[int]) -> str:
    return some([str(id) for id in token_ids], _SHOWN)


def _lines(profile: TextProfile, base_vocab_size: int) -> Iterator[str]:
    if profile.task_head:
        yield from _task_head_lines(profile.task_head)
    if profile.invocation_tokens:  # it has no vocabulary of its own, so there are no more lines than otherwise
        yield f"activated from the token ids {ids(profile.invocation_tokens)}"
    if list(profile.chat_templates) == ["default"]:
        yield "its own chat template"
    elif profile.chat_templates:
        yield f"its own chat templates: {_texts(sorted(profile.chat_templates))}"
    if profile.system_prompt is not None:
        yield f"system prompt: {quote(profile.system_prompt, 100)}"
    if profile.named_tokens:
        named = sorted(profile.named_tokens.items(), key=lambda item: (item[0] != "eos_token", item[0]))
        shown = [f"{quote(name, 30)[1:-1]} {quote(token, 30) if token else 'unset'}" for name, token in named]
        yield f"named tokens: {some(shown, _SHOWN)}"
    if profile.end_token_ids is not None:
        yield f"end token ids: {ids(profile.end_token_ids)}"
    if profile.sampling is not None:
        yield "sampling defaults: " + ", ".join(f"{name} {value:g}" for name, value in sorted(profile.sampling.items()))
    if profile.response_template is not None:
        yield "its own response template"
    if profile.tokenizer:
        yield from _tokenizer_lines(profile.tokenizer)
    if profile.trained_token_ids:
        yield f"trained special token ids: {ids(profile.trained_token_ids)}"
    if profile.image_settings:
        yield "image settings: " + ", ".join(f"{key} {value}" for key, value in sorted(profile.image_settings.items()))
    if profile.vocab_size is not None:
        yield f"vocabulary: {profile.vocab_size:,} rows instead of {base_vocab_size:,}"


def _task_head_lines(head: TaskHead) -> Iterator[str]:
    if head.labels:
        pad = "" if head.pad_token_id is None else f", pad token id {head.pad_token_id}"
        yield f"labels ({len(head.labels):,}, {head.probabilities}{pad}): {_texts(head.labels)}"
    else:
        steps = [f"{head.pooling} pooling", *(f"dense to {layer.outputs:,}" for layer in head.layers)]
        steps += ["normalised"] if head.normalize else []
        yield "vectors: " + ", ".join([*steps, f"cut to {head.dimensions:,}"] if head.dimensions else steps)
    inputs = ["through the chat template"] if head.as_chat else []
    inputs += [f"at most {head.max_tokens:,} tokens"] if head.max_tokens else []
    inputs += [f"prompts {_texts(named)}"] if (named := sorted(filter(head.prompts.get, head.prompts))) else []
    if inputs:
        yield f"inputs: {', '.join(inputs)}"


def _tokenizer_lines(change: TokenizerChange) -> Iterator[str]:
    if change.added_tokens:
        yield f"added or changed tokens: {_texts(token.content for token in change.added_tokens)}"
    if change.removed_token_ids:
        yield f"removed token ids: {ids(change.removed_token_ids)}"
    if change.rules is not None:
        yield "its own tokenizer rules"
    if change.model:
        yield f"its own tokenizer model: {len(change.model.entries):,} new entries, {len(change.model.merges):,} merges"


def _texts(texts: Iterable[str]) -> str:
    return some([quote(text, 30) for text in texts], _SHOWN)


def _shortened(line: str) -> str:
    data = line.encode()
    return line if len(data) <= MAX_LINE_BYTES else data[: MAX_LINE_BYTES - 3].decode(errors="ignore") + "…"
