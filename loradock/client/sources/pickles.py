"""Converts `adapter_model.bin` to safetensors. That happens here because the store never unpickles."""

import re
import warnings
from importlib import import_module
from pathlib import Path

from loradock.adapter_files import PICKLE_FILE
from loradock.client.sources.layout import refuse
from loradock.errors import FailedPrecondition
from loradock.settings import format_bytes

_SAFE_TORCH = (2, 11)  # the executor extra's floor; some older releases have ways around weights_only


def convert(pickle: Path, destination: Path, limit: int) -> Path:
    try:  # imported by name: nothing else in the client needs torch
        torch = import_module("torch")
        safetensors = import_module("safetensors.torch")
    except ImportError as error:
        raise _needs_extra(f"{error.name} is not installed") from error
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _SAFE_TORCH:
        raise _needs_extra(f"torch {torch.__version__} is too old to trust with one")
    try:
        with warnings.catch_warnings(action="ignore"), pickle.open("rb") as file:
            state = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # torch's message is left out, because it recommends weights_only=False
        raise refuse(
            f"{PICKLE_FILE} is damaged, or holds objects other than tensors, which could run code when loaded "
            f"({type(error).__name__}). Save the adapter again as safetensors."
        ) from error
    if not isinstance(state, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in state.items()):
        raise refuse(
            f"{PICKLE_FILE} does not hold tensors by name. Save the adapter again with PEFT's save_pretrained()."
        )
    if sum(tensor.numel() * tensor.element_size() for tensor in state.values()) > limit:
        raise refuse(
            f"{PICKLE_FILE} expands to over {format_bytes(limit)}. Raise --max-expanded-size if that is right."
        )
    try:
        # Cloned, because a pickle's tensors may be views of one storage and safetensors' may not.
        safetensors.save_file(
            {name: tensor.detach().contiguous().clone() for name, tensor in state.items()}, destination
        )
    except Exception as error:
        raise refuse(f"Cannot convert {PICKLE_FILE} to safetensors: {error}") from error
    return destination


def _needs_extra(cause: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"{PICKLE_FILE} is a pickle, and {cause}. Run `pip install 'loradock[executor]'`, or save the adapter as "
        "safetensors.",
        "MISSING_EXTRA",
    )
