"""Finds the fingerprint of the base's weights that a new version records. No version is stored without one."""

from collections.abc import Mapping

from loradock.errors import FailedPrecondition
from loradock.executor_limits import ExecutorLimits
from loradock.fingerprint import RANDOM_WEIGHTS
from loradock.names import quote


def fingerprint_of_executors(model_id: str, executors: Mapping[str, ExecutorLimits]) -> str:
    """Returns the fingerprint on which the running executors agree, for a store that cannot read the base itself."""
    served = {limits.base_fingerprint for limits in executors.values()}
    real = sorted(served - {""})
    if len(real) == 1:
        return real[0]
    if served == {""}:
        return RANDOM_WEIGHTS
    cause, way_out = "no executor is running", "Start an executor"
    if real:
        cause, way_out = f"its executors serve different weights ({real[0]}, {real[1]})", "Wait until they agree"
    raise FailedPrecondition(
        f"The store cannot read the weights of the base model {quote(model_id)}, and {cause}, so it cannot record "
        f"which weights this adapter is for. Nothing was stored. {way_out}, or give the store the weights; its log "
        "says why it cannot read them.",
        "NO_FINGERPRINT",
    )
