"""Presents a trainer's tensors and config as the files of an upload, without copying what is in host memory.

The safetensors library would copy everything twice, and the client does without it, numpy and torch.
"""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from loradock.adapter_files import CONFIG_FILE, WEIGHTS_FILE, choose_text_files, text_files_in
from loradock.client.sources.layout import refuse
from loradock.names import quote

Content: TypeAlias = Path | Sequence[memoryview]  # a file, or its pieces in memory

_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}


def files_in_memory(
    tensors: Mapping[str, Any], config: Any, text_folder: str | os.PathLike[str] | None
) -> dict[str, Content]:
    files: dict[str, Content] = {CONFIG_FILE: [memoryview(_config(config))], WEIGHTS_FILE: _safetensors(tensors)}
    if text_folder is None:
        return files
    folder = Path(text_folder).expanduser()
    names, _ = choose_text_files(text_files_in(folder), ())
    if not names:
        raise refuse(
            f"{quote(str(folder), 300)} is no folder with a tokenizer, a chat template or a generation config."
        )
    return files | {name: folder / name for name in names}


def _config(config: Any) -> bytes:
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise refuse(f"config must be a LoraConfig or a dictionary, not {type(config).__name__}.")
    try:
        return json.dumps(dict(fields), default=_as_list).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise refuse(f"config cannot be written as JSON: {error}.") from error


def _as_list(value: Any) -> list[Any]:
    """Turns a set into a list for JSON. PEFT keeps its target_modules in a set."""
    if not isinstance(value, set | frozenset):
        raise TypeError(f"it holds a {type(value).__name__}")
    return sorted(value)


def _safetensors(tensors: Mapping[str, Any]) -> list[memoryview]:
    if not isinstance(tensors, Mapping) or not all(isinstance(key, str) for key in tensors):
        raise refuse("tensors must be a dictionary by name, as PEFT's get_peft_model_state_dict returns it.")
    dtypes = {key: _dtype(key, tensor) for key, tensor in tensors.items()}
    specs = {}
    contents = []
    end = 0
    for key in sorted(tensors, key=lambda key: -tensors[key].itemsize):  # so that each is aligned
        content = _bytes_of(key, tensors[key])
        offsets = [end, end + len(content)]
        specs[key] = {"dtype": dtypes[key], "shape": list(tensors[key].shape), "data_offsets": offsets}
        contents.append(content)
        end += len(content)
    header = json.dumps(specs).encode()
    header += b" " * (-len(header) % 8)
    return [memoryview(len(header).to_bytes(8, "little") + header), *contents]


def _dtype(key: str, tensor: Any) -> str:
    if not (_is_torch(tensor) or hasattr(tensor, "__array_interface__")):
        raise refuse(f"{quote(key, 200)} is a {type(tensor).__name__}. Give torch's tensors or numpy's arrays.")
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise refuse(f"{quote(key, 200)} has the type {name}. Convert it to one of {', '.join(_DTYPES)}.")
    return _DTYPES[name]


def _is_torch(tensor: Any) -> bool:
    """Recognises a torch tensor without importing torch, which a caller with such a tensor has done already."""
    return "torch" in sys.modules and sys.modules["torch"].is_tensor(tensor)


def _bytes_of(key: str, tensor: Any) -> memoryview:
    if not _is_torch(tensor):
        return memoryview(tensor.ravel().view("uint8"))
    try:
        flat = tensor.detach().cpu().contiguous().view(-1)
        return memoryview(flat.view(sys.modules["torch"].uint8).numpy())
    except (RuntimeError, TypeError) as error:
        raise refuse(
            f"The values of {quote(key, 200)} cannot be read ({quote(str(error), 200)}). If it is sharded, gather it "
            "first, as with full_tensor()."
        ) from error
