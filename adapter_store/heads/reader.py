"""Finds out what an upload does (generate, classify or embed), and reads its task head."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from adapter_store.heads.layers import ReadHead
from adapter_store.heads.sentence_transformers import SentenceFolder
from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.changes import PackOptions
from adapter_store.reading.config import INVOCATION_TOKENS, AdapterConfig
from adapter_store.reading.findings import Findings, Refusal
from adapter_store.reading.keys import WRAPPERS
from adapter_store.reading.tensors import Tensor, TensorFile
from adapter_store.settings import Limits
from adapter_store.text.files import expect, reading
from loradock.adapter_files import CONFIG_FILE, ENCODER_FILE, MODEL_CONFIG_FILE, MODULES_FILE, WEIGHTS_FILE
from loradock.formats.task_head import TASK_NOUNS, HeadLayer, Task, TaskHead
from loradock.model.comparing import text_settings
from loradock.names import quote

MAX_LABEL_LENGTH = 256

_TASK_TYPES: dict[str, Task] = {"SEQ_CLS": "classify", "TOKEN_CLS": "classify_tokens", "FEATURE_EXTRACTION": "embed"}
_MODEL_CLASSES: dict[str, Task] = {"ForSequenceClassification": "classify", "ForTokenClassification": "classify_tokens"}
_HEAD_KEY = re.compile(
    r"(?:module\.)?(?:base_model\.model\.)?(?P<head>score|classifier|pre_classifier|qa_outputs|pooler)\.(?P<rest>.*)",
    re.DOTALL,
)
_HEAD_PART = re.compile(r"(?:modules_to_save\.(?:[^.]+\.)?)?(?P<part>weight|bias)")
_BIDIRECTIONAL_CLASS = re.compile(r"Bi(Model|For|Encoder)|Bidirectional")  # as LLM2Vec and others name theirs
_UNNAMED_LABEL = re.compile(r"LABEL_[0-9]+")  # what transformers writes where nobody has named them
_SAVE_THE_HEAD = 'Train with modules_to_save=["score"].'


def is_head_key(key: str) -> bool:
    return _HEAD_KEY.fullmatch(_without_wrappers(key)) is not None


def _without_wrappers(key: str) -> str:
    return ".".join(piece for piece in key.split(".") if piece not in WRAPPERS)


@dataclass(frozen=True)
class HeadReader:
    files: Mapping[str, Path]
    file: TensorFile
    config: AdapterConfig
    trained_config: Mapping[str, Any]  # the folder's config.json
    base: BaseModel
    options: PackOptions
    limits: Limits
    findings: Findings

    def read(self) -> ReadHead | None:
        """Returns None for an adapter that generates text. The pad token is left for the reader of the text files."""
        folder = SentenceFolder(self.files, self.limits, self.findings) if MODULES_FILE in self.files else None
        tensors = self._head_tensors()
        task = self._task(folder, tensors)
        self._check_causal(task, folder)
        self._check_options(task)
        if task == "generate":
            return None
        if task == "embed":
            read = self._embedding_head(folder, tensors)
        else:
            tokens = folder.logit_tokens() if folder else None
            if tokens and tensors:
                raise Refusal(MODULES_FILE, "BAD_MODULE", "it scores by tokens, yet the adapter has a head. Keep one.")
            read = self._token_difference(*tokens) if tokens else self._classifier(task, tensors)
            read.head = self._with_labels(read.head)
            read.head = folder.with_activation(read.head) if folder else read.head
        if folder:
            read.head = folder.with_text_settings(read.head, self.base.model.attentions[0].rotary.max_positions)
        return read

    def _head_tensors(self) -> dict[str, Tensor]:
        """Returns the classifier's `weight` and `bias`, as far as the file has them."""
        found: dict[str, Tensor] = {}
        for key, tensor in self.file.tensors.items():
            match = _HEAD_KEY.fullmatch(_without_wrappers(key))
            if match is None or match["rest"].startswith("original_module."):  # that is the head before training
                continue
            if "lora_" in match["rest"]:
                message = f"it adapts a head that starts as random numbers, which were not saved. {_SAVE_THE_HEAD}"
                raise Refusal(key, "MISSING_HEAD", message)
            part = _HEAD_PART.fullmatch(match["rest"])
            if part is None or match["head"] not in ("score", "classifier"):
                message = "a classifier's head is served only as one linear layer, as transformers' decoders have it."
                raise Refusal(key, "UNSERVED_HEAD", message)
            first = found.setdefault(part["part"], tensor)
            if first is not tensor and not self.file.equal(first.values, tensor.values):
                raise Refusal(
                    key, "DUPLICATE", f"it differs from {quote(first.name)}, and both are the head. Keep one."
                )
        return found

    def _task(self, folder: SentenceFolder | None, tensors: Mapping[str, Tensor]) -> Task:
        config = self.config
        if config.task_type == "QUESTION_ANS" or config.model_class.endswith("ForQuestionAnswering"):
            raise Refusal("task_type", "UNSERVED_HEAD", "finding an answer's span is not served. Use transformers.")
        if folder:  # sentence-transformers builds the model from its modules, whatever the adapter's config says
            return "classify" if folder.is_cross_encoder else "embed"
        by_class = next((task for end, task in _MODEL_CLASSES.items() if config.model_class.endswith(end)), None)
        declared = by_class or _TASK_TYPES.get(config.task_type)
        if tensors and declared in (None, "embed"):  # TRL's RewardTrainer leaves task_type as the script gave it
            if "bias" in tensors:
                message = f"the head has a bias, so it may be either kind. Write SEQ_CLS or TOKEN_CLS in {CONFIG_FILE}."
                raise Refusal("task_type", "BAD_CONFIG", message)
            return "classify"
        return declared or ("embed" if self.options.pooling else "generate")

    def _check_causal(self, task: Task, folder: SentenceFolder | None) -> None:
        """Refuses attention in both directions. Unlike other settings of config.json, this cannot be ignored."""
        settings = {MODEL_CONFIG_FILE: text_settings(self.trained_config)} if task != "generate" else {}
        if folder:
            settings[ENCODER_FILE] = folder.encoder.get("config_kwargs") or folder.encoder.get("config_args") or {}
        places = [name for name, keys in settings.items() if isinstance(keys, dict) and _is_bidirectional(keys)]
        places += [CONFIG_FILE] if _BIDIRECTIONAL_CLASS.search(self.config.model_class) else []
        if places:
            raise Refusal(
                places[0],
                "BIDIRECTIONAL",
                "the adapter was trained with attention in both directions, and the base that adapters share here is "
                "causal. Train with causal attention.",
            )

    def _check_options(self, task: Task) -> None:
        options = self.options
        classifies = task in ("classify", "classify_tokens")
        misplaced = {
            "--pooling": options.pooling and task != "embed",
            "--class-names": options.class_names and not classifies,
            "--multi-label": options.multi_label and not classifies,
        }
        if flag := next(filter(misplaced.get, misplaced), None):
            raise Refusal(flag, "BAD_OPTION", f"it does not apply to {TASK_NOUNS[task]}, which this is. Leave it out.")
        if task != "generate" and self.config.invocation_tokens:
            raise Refusal(INVOCATION_TOKENS, "LORA_VARIANT", "an Activated LoRA can only generate text, as in PEFT.")

    def _embedding_head(self, folder: SentenceFolder | None, tensors: Mapping[str, Tensor]) -> ReadHead:
        hidden_size = self.base.model.hidden_size
        if tensors:
            message = "it holds a classifier's head, which none of the folder's modules would apply. Save it again."
            raise Refusal(WEIGHTS_FILE, "UNSERVED_HEAD", message)
        asked = self.options.pooling
        if folder:
            read = folder.embedding_head(hidden_size)
            if asked not in ("", read.head.pooling):
                raise Refusal(
                    "--pooling", "BAD_OPTION", f"the folder says to pool by {read.head.pooling}. Leave it out."
                )
            return read
        if not asked:
            raise Refusal(
                "task_type",
                "NO_POOLING",
                "FEATURE_EXTRACTION makes this an embedding adapter, and its folder does not say how training pooled "
                "the tokens. Upload with --pooling last or --pooling mean.",
            )
        return ReadHead(TaskHead("embed", "last" if asked == "last" else "mean", normalize=True), hidden_size)

    def _classifier(self, task: Task, tensors: Mapping[str, Tensor]) -> ReadHead:
        if "weight" not in tensors:
            message = f"it lacks score.weight, so the classifier's head would be random. {_SAVE_THE_HEAD}"
            raise Refusal(WEIGHTS_FILE, "MISSING_HEAD", message)
        read = ReadHead(TaskHead(task, "last" if task == "classify" else "none"), self.base.model.hidden_size)
        read.skips_padding = task == "classify"
        read.add_layer(self.file, tensors["weight"], tensors.get("bias"))
        return read

    def _token_difference(self, yes: int, no: int | None) -> ReadHead:
        """Returns a classifier whose one logit is the LM head's for `yes` less that for `no`."""
        model = self.base.model
        weight = None if model.logits_cap else self.base.weight(model.head.name)
        changes_head = any("lm_head" in key or "embed_tokens" in key for key in self.file.tensors)
        if weight is None or changes_head or not all(0 <= id < model.vocab_size for id in (yes, no or 0)):
            raise Refusal(
                MODULES_FILE,
                "UNSERVED_MODULE",
                "LogitScore is served for the base's own tokens, with an LM head and an embedding that the adapter "
                "leaves alone and that are neither quantised nor capped.",
            )
        file, rows = weight
        row = file.read(rows[yes : yes + 1]).astype(np.float32)
        if no is not None:
            row -= file.read(rows[no : no + 1]).astype(np.float32)
        read = ReadHead(TaskHead("classify", "last"), model.hidden_size)
        read.append(HeadLayer(1), [[row / np.float32(model.logits_divisor)]])
        return read

    def _with_labels(self, head: TaskHead) -> TaskHead:
        """Names the logits, and chooses their probabilities as transformers' pipeline does."""
        count = head.layers[-1].outputs
        place, labels = "--class-names", self.options.class_names
        if not labels:
            place = MODEL_CONFIG_FILE if self.trained_config.get("id2label") else CONFIG_FILE
            with reading(place):
                labels = _listed(self.trained_config.get("id2label") or self.config.id2label)
        if all(map(_UNNAMED_LABEL.fullmatch, labels)):
            labels = tuple(f"LABEL_{index}" for index in range(count))
            if count > 1:
                self.findings.warnings.append(
                    "The folder does not name the labels, so they are LABEL_0 and so on. Name them with --class-names."
                )
        _check_labels(place, labels, count)
        problem = "multi_label_classification" if self.options.multi_label else self.trained_config.get("problem_type")
        if problem == "regression":
            return replace(head, labels=labels, probabilities="identity")
        is_independent = count == 1 or problem == "multi_label_classification"
        return replace(head, labels=labels, probabilities="sigmoid" if is_independent else "softmax")


def _is_bidirectional(settings: Mapping[str, Any]) -> bool:
    return settings.get("is_causal") is False or settings.get("use_bidirectional_attention") in (True, "all")


def _listed(id2label: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(str(expect(id2label, dict)[str(index)]) for index in range(len(id2label)))


def _check_labels(place: str, labels: Sequence[str], count: int) -> None:
    if len(labels) != count:
        message = f"it names {len(labels)} labels, and the head has {count}. Give --class-names one for each, in order."
        raise Refusal(place, "HEAD_WIDTH", message)
    if len(set(labels)) < count or not all(0 < len(one) <= MAX_LABEL_LENGTH and one.isprintable() for one in labels):
        message = f"labels must differ, and be printable texts of 1 to {MAX_LABEL_LENGTH} characters."
        raise Refusal(place, "BAD_LABEL", f"{message} Give others with --class-names.")
