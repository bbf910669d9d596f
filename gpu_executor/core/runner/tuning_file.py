"""Reads and writes the winners of `loradock tune`. Each device, compiler version and model shape has a file."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import triton

from gpu_executor.core.model.config import DecoderConfig
from gpu_executor.core.runner.hardware import Hardware
from gpu_executor.settings import RuntimeSettings

log = logging.getLogger(__name__)

FORMAT = 1
_MAX_BYTES = 1 << 20  # a file has a few dozen choices of 100 bytes each

Tuned = Mapping[str, Mapping[str, Any]]  # as `Choices` takes it


@dataclass(frozen=True)
class TuningFile:
    folder: Path
    key: dict[str, str]

    @classmethod
    def of(
        cls, settings: RuntimeSettings, hardware: Hardware, config: DecoderConfig, dtype: torch.dtype
    ) -> "TuningFile":
        if hardware.triton:
            key = {"device": hardware.name, "compiler": f"Triton {triton.__version__}"}
        else:
            from llvmlite.binding import get_host_cpu_name

            device = f"{get_host_cpu_name()}, {torch.get_num_threads()} threads"
            key = {"device": device, "compiler": f"Numba {version('numba')}"}
        model = config.model
        sizes = [[weight.shape for weight in model.weights.values()], [block.kind for block in model.attentions]]
        stored = type(config.quantization).__name__ if config.quantization else settings.quantization
        key |= {
            "shape": f"{model.model_type} {_digest(sizes)}, on {settings.tensor_parallel}",
            "types": f"{dtype}, {stored}, {settings.kv_cache_dtype}",
        }
        caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        return cls(Path(settings.tuning_dir) if settings.tuning_dir else caches / "loradock" / "tuning", key)

    @property
    def path(self) -> Path:
        return self.folder / f"{_digest(self.key)}.json"

    def read(self) -> Tuned | None:
        """Returns None if there is no such file, or none that this release can use. It then runs on the defaults."""
        try:
            with self.path.open("rb") as file:
                content = json.loads(file.read(_MAX_BYTES))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, RecursionError) as error:
            content = error
        match content:
            case {"format": number, "key": key, "choices": dict(choices)} if (number, key) == (FORMAT, self.key):
                return choices
        cause = content if isinstance(content, Exception) else f"it is no file of format {FORMAT} for this model"
        log.warning("%s is not used: %s. Run `loradock tune` again.", self.path, cause)
        return None

    def write(self, tuned: Tuned) -> None:
        """Replaces the file atomically, so an executor that starts meanwhile reads either the old or the new one."""
        self.folder.mkdir(parents=True, exist_ok=True)
        unfinished = self.path.with_suffix(f".{os.getpid()}.tmp")
        unfinished.write_text(json.dumps({"format": FORMAT, "key": self.key, "choices": tuned}, indent=1) + "\n")
        unfinished.replace(self.path)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
