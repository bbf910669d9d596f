"""Turns an upload's text files into its checked profile."""

import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.findings import Findings, Refusal
from adapter_store.reading.vocabulary import Vocabulary
from adapter_store.text import checks, summary, unapplied
from adapter_store.text.difference import folder_difference, sampling_difference
from adapter_store.text.files import WAY_OUT, read_object, reading
from adapter_store.text.folder import TextFolder, read_adapter, read_base
from loradock.adapter_files import GENERATION_FILE, SWIFT_ARGS_FILE, is_tokenizer_file
from loradock.formats.profile import TextProfile
from loradock.ignoring import Unapplied, listing
from loradock.model.comparing import text_settings
from loradock.text.generation import GenerationConfig, end_token_ids
from loradock.text.swift import SwiftArgs

# Parsing holds the interpreter's lock anyway, and one at a time bounds the memory that it takes.
_PARSING = threading.Lock()


class ProfileReader:
    def __init__(self, files: Mapping[str, Path], base: BaseModel, vocabulary: Vocabulary, findings: Findings) -> None:
        self._files = files
        self._base = base
        self._resized = TextProfile(vocab_size=vocabulary.vocab_size, ids_without_rows=vocabulary.ids_without_rows)
        self._findings = findings
        self._base_rows = base.model.vocab_size
        self._rows = vocabulary.vocab_size or self._base_rows
        self._own_text: TextFolder | None = None  # once it has been read

    def read(self, trained_token_ids: Collection[int], swift: SwiftArgs) -> TextProfile:
        profile = TextProfile()
        with self._findings:
            profile = self._read_tokenizer()
        with self._findings:
            profile = self._with_generation(profile)
        with self._findings:
            profile = self._with_swift_args(profile, swift)
        profile = replace(
            profile,
            trained_token_ids=self._special_among(trained_token_ids),
            vocab_size=self._resized.vocab_size,
            ids_without_rows=self._resized.ids_without_rows,
        )
        with self._findings:
            checks.check_size(profile)
        self._warn(profile)
        return profile

    def keep_base_text(self) -> TextProfile:
        self._warn(self._resized)
        return self._resized

    def pad_token_id(self, trained_config: Mapping[str, Any]) -> int | None:
        """Returns the id that a classifier was padded with in training. Call it after the profile is read.

        transformers takes it from the model's config, which PEFT does not save. Trainers copy it there from the
        tokenizer, so the adapter's own tokenizer counts for more than the base's config.
        """
        return next((id for id in self._pad_ids(trained_config) if type(id) is int and 0 <= id < self._rows), None)

    def _pad_ids(self, trained_config: Mapping[str, Any]) -> Iterator[Any]:
        yield text_settings(trained_config).get("pad_token_id")
        yield self._own_text and _pad_id_of(self._own_text)
        yield text_settings(self._base.files.config()).get("pad_token_id")
        yield _pad_id_of(self._base_text)

    @cached_property
    def _base_text(self) -> TextFolder:
        """Reads the base's text files, which only some uploads need."""
        with _PARSING:
            return read_base(self._base.files.folder)

    def _read_tokenizer(self) -> TextProfile:
        files = {name: path for name, path in self._files.items() if is_tokenizer_file(name)}
        if not files:
            return TextProfile()
        base = self._base_text
        if base.tokenizer is None:
            self._findings.warnings.append(
                f"The base has no tokenizer and is served in token ids only. Not applied: {listing(files)}."
            )
            return TextProfile()
        with _PARSING:
            folder = self._own_text = read_adapter(files, base)
            with reading("The text files"):
                profile = folder_difference(base, folder)
                for item in unapplied.tokenizer_files(base, folder):
                    self._findings.not_applied(item)
        if folder.templates and "default" not in folder.templates:
            self._findings.warnings.append("No chat template of the folder is named 'default', so plain chats fail.")
        checks.check_size(profile)
        checks.check_programs(profile, base, folder, self._findings)
        return profile

    def _with_generation(self, profile: TextProfile) -> TextProfile:
        if GENERATION_FILE not in self._files:
            return profile
        with _PARSING, reading(GENERATION_FILE):
            written = read_object(self._files, GENERATION_FILE)
            own = GenerationConfig.read(written)
        with reading(f"The base model's {GENERATION_FILE}"):
            of_base = self._base.files.read_json(GENERATION_FILE)
            base = GenerationConfig.read(of_base)
        # What the base sets alike is for its executors to refuse.
        if keys := tuple(key for key in own.unapplied if written[key] != of_base.get(key)):
            self._findings.not_applied(Unapplied(GENERATION_FILE, "transformers would generate other text.", keys))
        all_base_ends = tuple(sorted({*base.end_token_ids, *end_token_ids(self._base.files.config())}))
        if own.end_token_ids not in ((), base.end_token_ids, all_base_ends):
            if own.end_token_ids[-1] >= self._rows:
                raise Refusal(
                    GENERATION_FILE,
                    "BAD_TEXT_FILE",
                    f"eos_token_id lists an id beyond the model's {self._rows:,} tokens. Correct it. {WAY_OUT}",
                )
            profile = replace(profile, end_token_ids=own.end_token_ids)
        return replace(profile, sampling=sampling_difference(base.sampling, own.sampling))

    def _with_swift_args(self, profile: TextProfile, swift: SwiftArgs) -> TextProfile:
        if not swift.written or self._base_text.tokenizer is None:
            return profile
        base_templates = {name: template.text for name, template in self._base_text.templates.items()}
        template = (profile.chat_templates or base_templates).get("default", "")
        own_tokens = profile.tokenizer.added_tokens if profile.tokenizer else ()
        added = {token.content for token in (*self._base_text.tokenizer.added_tokens.values(), *own_tokens)}
        system_prompt = swift.system_prompt
        with reading(SWIFT_ARGS_FILE):
            keys = tuple(swift.unapplied_in_text(template, added))
            (system_prompt or "").encode()  # JSON can spell half of a surrogate pair, which is no text
        if system_prompt and template and not checks.takes_system_prompt(template, profile, self._base_text):
            keys += ("system",)
            system_prompt = None
        if keys:
            cause = "Prompts would differ from those of training. Put a tokenizer that writes those in the folder."
            self._findings.not_applied(Unapplied(SWIFT_ARGS_FILE, cause, keys))
        return replace(profile, system_prompt=system_prompt)

    def _special_among(self, token_ids: Collection[int]) -> tuple[int, ...]:
        if not token_ids or self._base_text.tokenizer is None:
            return ()
        added = self._base_text.tokenizer.added_tokens
        return tuple(sorted(id for id in set(token_ids) if id in added and added[id].special))

    def _warn(self, profile: TextProfile) -> None:
        if (profile.tokenizer or profile.vocab_size) and self._base_text.tokenizer:
            self._warn_of_tokens_without_rows(profile)
            self._warn_of_rows_without_text(profile)

    def _warn_of_tokens_without_rows(self, profile: TextProfile) -> None:
        """Warns of tokens beyond the adapter's vocabulary size. `read_vocabulary` warns of those below it."""
        tokens = self._token_ids(profile)
        if self._rows >= self._base_rows:  # what the base itself lacks is not the adapter's doing
            tokens -= self._token_ids(TextProfile())
        if rowless := sorted(id for id in tokens if id >= self._rows):
            self._findings.warnings.append(
                f"The tokenizer has ids with no row in the embedding: {summary.ids(rowless)}. They can be neither "
                "prompted nor generated, which does no harm to a token that only pads."
            )

    def _warn_of_rows_without_text(self, profile: TextProfile) -> None:
        """Warns of new ids that have no text.

        Spare rows, as `pad_to_multiple_of` leaves them, are usual where the folder's own tokenizer is served.
        """
        if self._rows <= self._base_rows or profile.tokenizer:
            return
        if textless := sorted(set(range(self._base_rows, self._rows)) - self._token_ids(profile)):
            self._findings.warnings.append(
                f"The adapter adds ids that the base's tokenizer has no text for: {summary.ids(textless)}."
            )

    def _token_ids(self, profile: TextProfile) -> set[int]:
        base = self._base_text.tokenizer
        assert base
        change = profile.tokenizer
        if change is None:
            return {*base.model.tokens, *base.added_tokens}
        own = range(change.model.size) if change.model else base.model.tokens
        kept = base.added_tokens.keys() - set(change.removed_token_ids)
        return {*own, *kept, *(token.id for token in change.added_tokens)}


def _pad_id_of(folder: TextFolder) -> int | None:
    pad = folder.named_tokens.get("pad_token")
    if folder.tokenizer is None or pad is None:
        return None
    added = (id for id, token in folder.tokenizer.added_tokens.items() if token.content == pad)
    return next(added, folder.tokenizer.model.ids.get(pad))
