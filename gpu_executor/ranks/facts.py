"""What must be the same on every rank."""

import hashlib
import json
from typing import Any

from gpu_executor.runtime.hardware import Hardware
from gpu_executor.runtime.settings import RuntimeSettings
from loradock.fingerprint import fingerprint
from loradock.model_files import ModelFiles


def rank_facts(settings: RuntimeSettings, hardware: Hardware) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "kind of device": hardware.device.type,
        # The first decides what images hold, and the second how a step's inputs are laid out.
        "support for FP8 and asynchronous tensor cores": f"{hardware.fp8} and {hardware.async_mma}",
    }
    if settings.ranks_here < settings.tensor_parallel:
        files = ModelFiles.open(settings.model)
        facts["config.json's digest"] = hashlib.sha256(json.dumps(files.config(), sort_keys=True).encode()).hexdigest()
        facts["fingerprint of the weights"] = "" if settings.random_weights else fingerprint(files)
    return facts
