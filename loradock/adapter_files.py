"""The names under which PEFT, transformers and sentence-transformers save an adapter.

The client chooses files by them, and the store takes no others, so no name of an upload can leave its folder.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLE_FILE = "adapter_model.bin"  # only the client reads it
MLX_WEIGHTS_FILE = "adapters.safetensors"  # what mlx-lm saves in place of WEIGHTS_FILE
NON_LORA_FILE = "non_lora_trainables.bin"  # a pickle of the other weights that LLaVA's scripts trained
SWIFT_ARGS_FILE = "args.json"  # the settings of an ms-swift run, which it reads back for inference
MODEL_CONFIG_FILE = "config.json"  # only compared with the base's
GENERATION_FILE = "generation_config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"
IMAGE_FILES = (PREPROCESSOR_FILE, PROCESSOR_FILE)

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
VOCAB_FILE = "vocab.json"
MERGES_FILE = "merges.txt"
SENTENCEPIECE_FILE = "tokenizer.model"
TEMPLATE_FILE = "chat_template.jinja"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
TEMPLATE_FOLDER = "additional_chat_templates"

# These are sentence-transformers'. A module's folder has its position and its class in its name.
MODULES_FILE = "modules.json"
ENCODER_FILE = "sentence_bert_config.json"
SENTENCE_FILE = "config_sentence_transformers.json"
MODULE_FILES = tuple(
    f"{position}_{file}"
    for position in range(1, 7)
    for file in (
        *("Pooling/config.json", "Normalize/config.json", "LogitScore/config.json"),
        *("Dense/config.json", "Dense/model.safetensors"),
    )
)
MODULE_FOLDERS = frozenset(file.partition("/")[0] for file in MODULE_FILES)
_SENTENCE_FILES = (MODULES_FILE, ENCODER_FILE, SENTENCE_FILE)

MAX_TEMPLATES = 16
MAX_UNUSED_FILES = 100  # that an upload names
MAX_SOURCE_BYTES = 1024  # of the text that says where an upload came from

_OLDER_VOCABULARY_FILES = (VOCAB_FILE, MERGES_FILE, SENTENCEPIECE_FILE)  # tokenizer.json takes their place
TOKENIZER_FILES = (
    *(TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE),
    *(TEMPLATE_FILE, PROCESSOR_TEMPLATE_FILE, *_OLDER_VOCABULARY_FILES),
)
ANY_WEIGHTS_FILE = (WEIGHTS_FILE, PICKLE_FILE, MLX_WEIGHTS_FILE)  # of several in one folder, the first is taken
_OWN_FILES = (MODEL_CONFIG_FILE, GENERATION_FILE, SWIFT_ARGS_FILE, NON_LORA_FILE)  # taken from the adapter's folder
UPLOAD_FILES = (
    *(CONFIG_FILE, WEIGHTS_FILE, MLX_WEIGHTS_FILE),
    *(*_OWN_FILES, *TOKENIZER_FILES, *IMAGE_FILES, *_SENTENCE_FILES),
)

_NAMED_TEMPLATE = re.compile(rf"{TEMPLATE_FOLDER}/(\w[\w.-]{{0,63}})\.jinja", re.ASCII)
_MAY_CHANGE_ANSWERS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|npz|jinja|model|tiktoken)|(tokenization|modeling|configuration)_.*\.py"
    r"|tekken\.json|vocab\.txt|tokenizer\..*\.json|tokenizer\.model\..*",
    re.DOTALL,
)
_TRAINING_STATE = re.compile(
    r"(adapter_model\.|training_args|optimizer|scheduler|scaler|rng_state|random_states).*"
    r"|[0-9]+_adapters\.safetensors"  # mlx-lm's checkpoints
)
# Beside an adapter, torchtune saves the same factors under its own names, and the base with the adapter merged in.
_TORCHTUNE_ADAPTER = re.compile(r"adapter_(model|[0-9]+)\.pt")
_TORCHTUNE_MERGED = re.compile(r"(ft-)?model-[0-9]+-of-[0-9]+\.(safetensors|bin)|hf_model_[0-9]+_[0-9]+\.pt")


def template_name(file: str) -> str | None:
    match = _NAMED_TEMPLATE.fullmatch(file)
    return match[1] if match else None


def is_tokenizer_file(name: str) -> bool:
    return name in TOKENIZER_FILES or template_name(name) is not None


def is_upload_file(name: str) -> bool:
    return name in UPLOAD_FILES or name in MODULE_FILES or is_tokenizer_file(name)


def text_files_in(folder: Path) -> list[str]:
    """Without listing the folder, which may be large or closed to us."""
    templates = [f"{TEMPLATE_FOLDER}/{path.name}" for path in (folder / TEMPLATE_FOLDER).glob("*.jinja")]
    names = (GENERATION_FILE, *TOKENIZER_FILES, *IMAGE_FILES, *sorted(templates))
    return [name for name in names if os.path.isfile(folder / name)]


def choose_text_files(own: Collection[str], parent: Collection[str]) -> tuple[list[str], list[str]]:
    """Returns the files to upload beside the config and the weights: from the adapter's folder, and from its parent.

    A named adapter sits one level below the tokenizer that the trainer saved with it, and so may a checkpoint.
    """
    configs = [name for name in _OWN_FILES if name in own]
    configs += [name for name in (*_SENTENCE_FILES, *MODULE_FILES) if name in own and MODULES_FILE in own]
    tokenizer = _tokenizer_files(own)
    has_tokenizer = any(name in own for name in (TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, *_OLDER_VOCABULARY_FILES))
    inherited = [] if has_tokenizer else _tokenizer_files(parent)
    if inherited and GENERATION_FILE in parent:
        inherited.append(GENERATION_FILE)
    images = [name for name in IMAGE_FILES if name in own]
    if inherited and not images:
        inherited += [name for name in IMAGE_FILES if name in parent]
    return configs + tokenizer + images, [name for name in inherited if name not in own]


def unused_files(own: Collection[str]) -> list[str]:
    """Returns the files of an adapter's folder that are never applied, though they may change the answer.

    Only NON_LORA_FILE is uploaded too, so that the store can look into it and keep it.
    """
    names = [name for name in own if name == NON_LORA_FILE or not is_upload_file(name)]
    names = [name for name in names if not _TRAINING_STATE.fullmatch(name)]
    if any(map(_TORCHTUNE_ADAPTER.fullmatch, own)):
        names = [name for name in names if not _TORCHTUNE_MERGED.fullmatch(name)]
    return sorted(name for name in names if _MAY_CHANGE_ANSWERS.fullmatch(name))[:MAX_UNUSED_FILES]


def as_source(place: str) -> str:
    """Returns a path or an address as an upload's source: printable, and cut at its start if it is too long."""
    text = "".join(character if character.isprintable() else repr(character)[1:-1] for character in place)
    encoded = text.encode()
    return text if len(encoded) <= MAX_SOURCE_BYTES else "…" + encoded[3 - MAX_SOURCE_BYTES :].decode(errors="ignore")


def _tokenizer_files(names: Collection[str]) -> list[str]:
    superseded = _OLDER_VOCABULARY_FILES if TOKENIZER_FILE in names else ()
    # One over the limit is enough for the store to refuse them.
    templates = sorted(filter(template_name, names))[: MAX_TEMPLATES + 1]
    return [name for name in TOKENIZER_FILES if name in names and name not in superseded] + templates
