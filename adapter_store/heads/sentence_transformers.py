"""Reads a sentence-transformers folder: the modules that follow the decoder, and how a text is prepared for it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from adapter_store.heads.layers import ReadHead
from adapter_store.reading.findings import Findings, Refusal
from adapter_store.reading.tensors import TensorFile
from adapter_store.settings import Limits
from adapter_store.text.files import expect, read_object, read_text
from loradock.adapter_files import (
    ENCODER_FILE,
    MODULE_FILES,
    MODULES_FILE,
    SENTENCE_FILE,
    TOKENIZER_CONFIG_FILE,
)
from loradock.field_types import checked
from loradock.formats.task_head import Activation, PoolingMode, TaskHead
from loradock.ignoring import Unapplied
from loradock.names import quote

POOLING_MODES: dict[str, PoolingMode] = {
    "lasttoken": "last",
    "mean": "mean",
    "weightedmean": "weighted_mean",
    "mean_sqrt_len_tokens": "sqrt_mean",
    "max": "max",
}
ACTIVATIONS: dict[str, Activation] = {
    "torch.nn.modules.linear.Identity": "identity",
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.Sigmoid": "sigmoid",
}
MAX_PROMPTS = 256
MAX_PROMPT_LENGTH = 8192

_MAX_MODULES_SIZE = 64 << 10
# Before version 5.4, each mode was a flag of its own.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_READ_KEYS = {"transformer_task", "modality_config", "module_output_name", "max_seq_length", "unpad_inputs"}
_VECTOR = "sentence_embedding"


@dataclass(frozen=True)
class Module:
    kind: str  # the name of its class
    folder: str


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = quote(f"it lacks {error}" if isinstance(error, KeyError) else str(error), 200)[1:-1]
        message = f"it is not as sentence-transformers saves it ({cause}). Save the model again."
        raise Refusal(name, "BAD_MODULE", message) from None


class SentenceFolder:
    def __init__(self, files: Mapping[str, Path], limits: Limits, findings: Findings) -> None:
        self._files = files
        self._limits = limits
        self._findings = findings
        self.encoder = read_object(files, ENCODER_FILE)
        self._model = read_object(files, SENTENCE_FILE)
        self.modules = self._read_modules()  # those after the decoder
        self.is_cross_encoder = self._model.get("model_type") == "CrossEncoder"

    def embedding_head(self, hidden_size: int) -> ReadHead:
        """Returns the head that the modules make: one that pools, any dense ones, and then one that normalises."""
        self._expect_task("feature-extraction")
        pooling, *others = self.modules or [Module("", "")]
        if pooling.kind != "Pooling":
            raise _unserved("the decoder is not followed by a Pooling module, so there is no single vector")
        read = ReadHead(self._read_pooling(pooling, hidden_size), hidden_size)
        for module in others:
            if module.kind not in ("Dense", "Normalize") or read.head.normalize:
                raise _unserved(f"the module {quote(module.folder, 60)} is not served in that place")
            name, config = self._config_of(module, required=module.kind == "Dense")
            if any(config.get(key) not in (None, _VECTOR) for key in ("module_input_name", "module_output_name")):
                raise Refusal(name, "UNSERVED_MODULE", f"it does not work on {_VECTOR}, which is all that is served.")
            if module.kind == "Dense":
                self._add_dense(module, name, config, read)
            else:
                read.head = replace(read.head, normalize=True)
        with _reading(SENTENCE_FILE):
            dimensions = expect(self._model.get("truncate_dim") or read.width, int)
            read.head = checked(replace(read.head, dimensions=dimensions if dimensions < read.width else None))
        return read

    def logit_tokens(self) -> tuple[int, int | None] | None:
        """Returns the tokens for yes and no, or None for a cross-encoder that has a classifier's head."""
        if not self.modules:
            self._expect_task("sequence-classification")
            return None
        if [module.kind for module in self.modules] != ["LogitScore"]:
            raise _unserved("of a cross-encoder's modules, only a single LogitScore is served")
        self._expect_task("text-generation", "any-to-any")
        name, config = self._config_of(self.modules[0])
        with _reading(name):
            no = config.get("false_token_id")
            return expect(config["true_token_id"], int), None if no is None else expect(no, int)

    def with_activation(self, head: TaskHead) -> TaskHead:
        """Returns a cross-encoder's head with the function that `predict` applies to its logits."""
        named = self._model.get("activation_fn")
        activation = ACTIVATIONS.get(str(named))
        if activation == "sigmoid" or activation == "identity":
            return replace(head, probabilities=activation)
        if named is not None:
            self._findings.not_applied(Unapplied(SENTENCE_FILE, "The scores would differ.", ("activation_fn",)))
        return head

    def with_text_settings(self, head: TaskHead, max_positions: int) -> TaskHead:
        """Returns the head with the prompts, the use of the chat template, and the longest input."""
        with _reading(SENTENCE_FILE):
            prompts = {name: text or "" for name, text in (self._model.get("prompts") or {}).items()}
            default = self._model.get("default_prompt_name")
            if default is not None and default not in prompts:
                raise ValueError("default_prompt_name is none of the prompts")
            head = checked(replace(head, prompts=prompts, default_prompt=default))
        if len(prompts) > MAX_PROMPTS or any(len(name + text) > MAX_PROMPT_LENGTH for name, text in prompts.items()):
            message = f"the limit is {MAX_PROMPTS} prompts, of {MAX_PROMPT_LENGTH:,} characters each."
            raise Refusal(SENTENCE_FILE, "TEXT_LIMIT", message)
        of_tokenizer = read_object(self._files, TOKENIZER_CONFIG_FILE).get("model_max_length")
        with _reading(ENCODER_FILE):
            encoder = self.encoder
            processing = {key: dict(value) for key, value in (encoder.get("processing_kwargs") or {}).items()}
            opens_turn = bool(processing.get("chat_template", {}).pop("add_generation_prompt", False))
            settings = encoder | {"processing_kwargs": any(processing.values())}
            if keys := tuple(key for key, value in settings.items() if value and key not in _READ_KEYS):
                self._findings.not_applied(Unapplied(ENCODER_FILE, "The model would read other tokens.", keys))
            longest = encoder.get("max_seq_length") or of_tokenizer or max_positions
            return checked(
                replace(
                    head,
                    as_chat="message" in (encoder.get("modality_config") or ()),
                    add_generation_prompt=opens_turn,
                    max_tokens=int(longest) if 0 < longest < max_positions else None,
                )
            )

    def _read_modules(self) -> list[Module]:
        if self._files[MODULES_FILE].stat().st_size > _MAX_MODULES_SIZE:
            raise _unserved("it lists too many modules")
        with _reading(MODULES_FILE):
            modules = []
            for entry in expect(json.loads(read_text(self._files, MODULES_FILE)), list):
                package, *_, kind = entry["type"].split(".")
                if package != "sentence_transformers":
                    raise _unserved(f"{quote(entry['type'], 80)} is custom code, which loradock never runs")
                modules.append(Module(kind, expect(entry["path"], str)))
        if modules[:1] != [Module("Transformer", "")]:
            raise _unserved("its first module is not the decoder in this folder")
        return [module for module in modules[1:] if module.kind != "Dropout"]

    def _expect_task(self, *tasks: str) -> None:
        task = self.encoder.get("transformer_task", "feature-extraction")
        if task not in tasks:
            message = f"transformer_task is {quote(str(task), 40)}, and these modules are served only with {tasks[0]}."
            raise Refusal(ENCODER_FILE, "UNSERVED_MODULE", message)

    def _config_of(self, module: Module, required: bool = True) -> tuple[str, dict[str, Any]]:
        name = f"{module.folder}/config.json"
        if name not in MODULE_FILES:
            raise _unserved(f"{quote(module.folder, 60)} is not the folder of one of the first six modules")
        if required and name not in self._files:
            raise Refusal(name, "MISSING_HEAD", f"{MODULES_FILE} names it, and it is missing. Upload the whole folder.")
        return name, read_object(self._files, name)

    def _read_pooling(self, module: Module, hidden_size: int) -> TaskHead:
        name, config = self._config_of(module)
        with _reading(name):
            modes = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
            mode, *others = [modes] if isinstance(modes, str) else modes or ["mean"]
            width = config.get("embedding_dimension", config.get("word_embedding_dimension", hidden_size))
            if mode == "cls":
                message = "it pools the first token, which needs attention in both directions. Train with lasttoken."
                raise Refusal(name, "BIDIRECTIONAL", message)
            if others or mode not in POOLING_MODES:
                message = f"it must pool in exactly one of these ways: {', '.join(POOLING_MODES)}."
                raise Refusal(name, "UNSERVED_MODULE", message)
            if expect(width, int) != hidden_size:
                message = f"it pools {width} values, and the base model's hidden states have {hidden_size}."
                raise Refusal(name, "HEAD_WIDTH", f"{message} The adapter was trained on another base.")
        return TaskHead("embed", POOLING_MODES[mode], pools_prompt=bool(config.get("include_prompt", True)))

    def _add_dense(self, module: Module, config_name: str, config: dict[str, Any], read: ReadHead) -> None:
        activation = ACTIVATIONS.get(str(config.get("activation_function", "torch.nn.modules.activation.Tanh")))
        if activation is None or config.get("use_residual"):
            message = f"a dense module is served without a residual, and with one of {', '.join(ACTIVATIONS.values())}."
            raise Refusal(config_name, "UNSERVED_MODULE", message)
        name = f"{module.folder}/model.safetensors"
        if name not in self._files:
            message = "it is missing. If the folder has a pickle instead, load the model and save it again."
            raise Refusal(name, "MISSING_HEAD", message)
        try:
            file = TensorFile(self._files[name], self._limits.max_header_size, self._limits.max_tensors)
        except Refusal as refusal:
            raise Refusal(name, refusal.problem.reason, refusal.problem.message) from None
        expected = {"linear.weight", "linear.bias"} if config.get("bias", True) else {"linear.weight"}
        if file.tensors.keys() != expected:
            raise Refusal(name, "BAD_MODULE", f"it must hold exactly {' and '.join(sorted(expected))}. Save it again.")
        read.add_layer(file, file.tensors["linear.weight"], file.tensors.get("linear.bias"), activation, f"{name}: ")


def _unserved(cause: str) -> Refusal:
    served = "After the decoder, loradock serves Pooling, then any Dense modules, and then Normalize."
    return Refusal(MODULES_FILE, "UNSERVED_MODULE", f"{cause}. {served}")
