"""Decides whether an engine serves images, and how much of the device's memory it keeps free for them."""

from importlib.util import find_spec
from typing import NamedTuple

from gpu_executor.core.model.loading.tower import TowerCheckpoint
from gpu_executor.core.runner.memory import ModelNeeds, plan_memory
from gpu_executor.core.runner.step import EngineLimits
from gpu_executor.settings import RuntimeSettings
from loradock.errors import FailedPrecondition
from loradock.model.description import Model
from loradock.model_files import ModelFiles
from loradock.settings import GIB, format_bytes

_MOST_WORKING_BYTES = 2 * GIB  # an estimate for Qwen's tower on 16 megapixels, which is its processor's limit
_WORKING_FRACTION = 1 / 8  # of what the text model's weights leave, as is the next
_UNASKED_FRACTION = 1 / 3


class TowerPlan(NamedTuple):
    checkpoint: TowerCheckpoint | None = None
    reserved_bytes: int = 0
    refusal: str = ""  # exactly if there is no checkpoint


def plan_tower(
    settings: RuntimeSettings, files: ModelFiles, model: Model, itemsize: int, left: int | None
) -> TowerPlan:
    """`left` is what the text model's weights leave of a GPU, and None on a CPU."""
    plan = _plan(settings, files, model, itemsize, left)
    if plan.refusal and settings.images == "on":
        raise FailedPrecondition(f"--images on: {plan.refusal}")
    return plan


def plan_with_tower(
    settings: RuntimeSettings, needs: ModelNeeds, tower: TowerPlan, gpu: bool, free: int, overhead: int = 0
) -> tuple[EngineLimits, int, TowerPlan]:
    """Returns what `plan_memory` does, and the tower's plan. A tower that nobody has asked for gives way to flags."""
    try:
        return *plan_memory(settings, needs, gpu, free, overhead + tower.reserved_bytes), tower
    except FailedPrecondition as error:
        if not tower.reserved_bytes:
            raise
        size = format_bytes(tower.reserved_bytes)
        if settings.images == "on":
            raise FailedPrecondition(f"{error.message} --images on keeps {size} for the vision tower.") from None
    refusal = f"The executor's sizes leave no room for the {size} that the vision tower needs. Lower --kv-cache-size."
    return *plan_memory(settings, needs, gpu, free, overhead), TowerPlan(refusal=refusal)


def _plan(settings: RuntimeSettings, files: ModelFiles, model: Model, itemsize: int, left: int | None) -> TowerPlan:
    if model.vision is None:
        return TowerPlan(refusal=f"loradock reads no images with this base model ({model.model_type}).")
    if settings.images == "off":
        return TowerPlan(refusal="This executor was started with --images off.")
    if not find_spec("PIL"):
        return TowerPlan(refusal="Images need an extra. Run `pip install 'loradock[images]'` on the executor.")
    if settings.random_weights and settings.images == "auto":
        return TowerPlan(refusal="With --random-weights, images need --images on.")
    checkpoint = (TowerCheckpoint.random if settings.random_weights else TowerCheckpoint.open)(files, model)
    if checkpoint is None:
        return TowerPlan(refusal="The base model's checkpoint lacks its vision tower, or has it only quantised.")
    if left is None:
        return TowerPlan(checkpoint)
    size = checkpoint.num_values * itemsize + min(int(max(left, 0) * _WORKING_FRACTION), _MOST_WORKING_BYTES)
    if settings.images == "auto" and size > left * _UNASKED_FRACTION:
        return TowerPlan(
            refusal=f"The vision tower needs {format_bytes(size)} of the {format_bytes(max(left, 0))} that the GPU has "
            "beside the text model. Start the executor with --images on to give it that."
        )
    return TowerPlan(checkpoint, size)
