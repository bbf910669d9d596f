"""Lists what must be the same on every rank."""

import hashlib
import json
from typing import Any

from gpu_executor.core.runner.hardware import Hardware
from gpu_executor.settings import RuntimeSettings
from loradock.fingerprint import fingerprint
from loradock.model_files import ModelFiles


def rank_facts(settings: RuntimeSettings, hardware: Hardware, first_of_machine: bool) -> dict[str, Any]:
    # Each rank routes tokens to experts by itself, and other cards could round a near tie apart.
    facts: dict[str, Any] = {"device": hardware.name}
    # The fingerprint of a hub model takes hundreds of requests, and a machine's ranks all read the same files.
    if first_of_machine and settings.ranks_here < settings.tensor_parallel:
        files = ModelFiles.open(settings.model)
        facts["config.json's digest"] = hashlib.sha256(json.dumps(files.config(), sort_keys=True).encode()).hexdigest()
        facts["fingerprint of the weights"] = "" if settings.random_weights else fingerprint(files)
    return facts
