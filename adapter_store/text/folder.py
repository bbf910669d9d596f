"""Reads the text files of a base's or an adapter's folder as transformers 5 reads them."""

import filecmp
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from adapter_store.reading.findings import Refusal
from adapter_store.text import probes
from adapter_store.text.files import WAY_OUT, expect, read_object, read_text, reading, too_large
from adapter_store.text.tokenizer import (
    SavedTokenizer,
    TokenModel,
    read_tekken,
    read_tokenizer_json,
    read_vocab_and_merges,
)
from adapter_store.text.tokens import ListedTokens
from loradock.adapter_files import (
    MAX_TEMPLATES,
    PROCESSOR_TEMPLATE_FILE,
    SENTENCEPIECE_FILE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    VOCAB_FILE,
    template_name,
    text_files_in,
)
from loradock.errors import FailedPrecondition
from loradock.sandbox import LimitReached, ProgramFailed, Sandbox
from loradock.settings import format_bytes
from loradock.text import tekken

MAX_TEMPLATE_SIZE = 256 << 10
_CACHED_BASES = 8


@dataclass(frozen=True)
class Template:
    text: str
    file: str


@dataclass(frozen=True)
class TextFolder:
    files: Mapping[str, Path]
    config: dict[str, Any]  # tokenizer_config.json
    named_tokens: dict[str, str | None]
    templates: dict[str, Template]
    saved: SavedTokenizer | None  # as the vocabulary's own files have it
    tokenizer: SavedTokenizer | None  # with the tokens that the other files add


def read_base(folder: Path) -> TextFolder:
    paths = [folder / name for name in text_files_in(folder)]
    try:
        return _read_base(folder, tuple((path, path.stat().st_mtime_ns) for path in paths))
    except Refusal as error:
        cause = error.problem.message.partition(". ")[0]
        raise FailedPrecondition(
            f"The store cannot read the base model's {error.problem.place}: {cause}. Have it mended. {WAY_OUT}"
        ) from None


@lru_cache(_CACHED_BASES)
def _read_base(folder: Path, stamped: tuple[tuple[Path, int], ...]) -> TextFolder:
    files = {path.relative_to(folder).as_posix(): path for path, _ in stamped}
    if tekken.has_only_tekken(folder):
        converted = read_tekken(folder)
        read = _read(files, converted, converted)
        return replace(read, named_tokens={**tekken.NAMED_TOKENS, **read.named_tokens})
    saved = None
    if TOKENIZER_FILE in files:
        saved = read_tokenizer_json(files)
    elif VOCAB_FILE in files:
        saved = SavedTokenizer(read_vocab_and_merges(files))
    elif SENTENCEPIECE_FILE in files:
        with reading(SENTENCEPIECE_FILE):
            pieces, scores = probes.read_pieces(str(files[SENTENCEPIECE_FILE]))
        saved = SavedTokenizer(TokenModel(dict(enumerate(pieces)), scores))
    return _read(files, saved, saved)


def read_adapter(files: Mapping[str, Path], base: TextFolder) -> TextFolder:
    """Reads an adapter's text files. What it has no file for is as the base has it."""
    assert base.tokenizer
    if TOKENIZER_FILE in files:
        saved = base.saved if same_file(TOKENIZER_FILE, files, base.files) else read_tokenizer_json(files)
        return _read(files, saved, saved)
    tokenizer = base.tokenizer
    if VOCAB_FILE in files:
        model = read_vocab_and_merges(files)
        merges = tokenizer.model.merges if model.merges is None else model.merges
        if tokenizer.model.scores is not None:
            raise _needs_tokenizer_json(VOCAB_FILE, "the base's tokenizer is of another kind")
        tokenizer = replace(tokenizer, model=replace(tokenizer.model, tokens=model.tokens, merges=merges))
    elif SENTENCEPIECE_FILE in files and not same_file(SENTENCEPIECE_FILE, files, base.files):
        _check_pieces(files[SENTENCEPIECE_FILE], tokenizer.model)
    return _read(files, None, tokenizer)


def same_file(name: str, files: Mapping[str, Path], others: Mapping[str, Path]) -> bool:
    return name in others and filecmp.cmp(files[name], others[name], shallow=False)


def processor_templates(files: Mapping[str, Path]) -> dict[str, Template]:
    return _listed_templates(read_object(files, PROCESSOR_TEMPLATE_FILE), PROCESSOR_TEMPLATE_FILE)


def _read(files: Mapping[str, Path], saved: SavedTokenizer | None, tokenizer: SavedTokenizer | None) -> TextFolder:
    config = read_object(files, TOKENIZER_CONFIG_FILE)
    listed = ListedTokens.read(files, config)
    templates = _template_files(files) or _listed_templates(config, TOKENIZER_CONFIG_FILE) or processor_templates(files)
    if len(templates) > MAX_TEMPLATES:
        raise too_large("The chat templates", f"there are over {MAX_TEMPLATES}")
    with reading(TOKENIZER_CONFIG_FILE):
        complete = listed.added_to(tokenizer) if tokenizer else None
    return TextFolder(files, config, listed.names, templates, saved, complete)


def _template_files(files: Mapping[str, Path]) -> dict[str, Template]:
    names = {TEMPLATE_FILE: "default"} if TEMPLATE_FILE in files else {}
    names |= {file: name for file in files if (name := template_name(file))}
    templates = {}
    for file, name in names.items():
        with reading(file):
            if text := read_text(files, file):
                templates[name] = _template(text, file)
    return templates


def _listed_templates(config: Mapping[str, Any], file: str) -> dict[str, Template]:
    with reading(file):
        listed = config.get("chat_template") or {}
        if isinstance(listed, str):
            listed = {"default": listed}
        elif isinstance(listed, list):
            listed = {entry["name"]: entry["template"] for entry in listed}
        return {expect(name, str): _template(expect(text, str), file) for name, text in listed.items()}


def _template(text: str, file: str) -> Template:
    """Normalises a template as Jinja does, which reads each line end as a line feed and drops one at the very end."""
    if len(text.encode()) > MAX_TEMPLATE_SIZE:
        raise too_large(file, f"a chat template is over the limit of {format_bytes(MAX_TEMPLATE_SIZE)}")
    text = re.sub(r"\r\n?", "\n", text)
    return Template(text if text.endswith("\n\n") else text.removesuffix("\n"), file)


def _check_pieces(path: Path, base: TokenModel) -> None:
    try:
        with Sandbox() as sandbox:
            pieces, _ = sandbox.call(probes.read_pieces, str(path))
    except (ProgramFailed, LimitReached):
        raise _needs_tokenizer_json(SENTENCEPIECE_FILE, "SentencePiece cannot read it") from None
    if dict(enumerate(pieces)) != base.tokens:
        raise _needs_tokenizer_json(SENTENCEPIECE_FILE, "its pieces are not the base's")


def _needs_tokenizer_json(name: str, cause: str) -> Refusal:
    return Refusal(
        name,
        "BAD_TOKENIZER",
        f"{cause}, and the folder has no {TOKENIZER_FILE}. Load and save the tokenizer with transformers 5, which "
        f"writes one. {WAY_OUT}",
    )
