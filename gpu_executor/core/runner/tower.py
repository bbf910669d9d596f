"""Runs transformers' vision tower on one image at a time, with the adapter that a slot holds for it.

The adapter is applied for the length of one call: hooks add each LoRA's delta to its module's output, and replaced
tensors stand in for the tower's own. Both read the slot directly, so nothing of an adapter outlasts it.
"""

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.backends import mkldnn
from torch.func import functional_call
from torch.nn import functional

from gpu_executor.core.model.loading.tower import TowerCheckpoint
from gpu_executor.core.runner.pool import AdapterPool
from gpu_executor.protocol import PixelFile, shortened
from loradock.errors import Cancelled, FailedPrecondition, InvalidArgument, LoradockError, ResourceExhausted
from loradock.formats.device_adapter import TowerTensor

log = logging.getLogger(__name__)

_CONVOLUTIONS = {nn.Conv2d: functional.conv2d, nn.Conv3d: functional.conv3d}


class _Encoder(nn.Module):
    """Returns an image's features: [tokens, 1 + deepstack, hidden]."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Tensor) -> Tensor:
        pixels = inputs["pixel_values"]
        if pixels.is_cpu and pixels.ndim == 5:  # SmolVLM's tiles, of which one at a time stays in a CPU's caches
            tiles = range(pixels.shape[1])
            return torch.cat([self._features({name: x[:, [tile]] for name, x in inputs.items()}) for tile in tiles])
        return self._features(inputs)

    def _features(self, inputs: dict[str, Tensor]) -> Tensor:
        output = self.model.get_image_features(**inputs, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([torch.cat([*pieces]) for pieces in layers], 1)


class _OneDnnLinear(nn.Linear):
    """Multiplies with oneDNN. torch's own choice for fp32 is MKL, which takes over three times as long on Zen 5."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(input.contiguous(), self.weight, self.bias, "none", [], "")


class Tower:
    def __init__(self, checkpoint: TowerCheckpoint, pool: AdapterPool, dtype: torch.dtype, seconds: float) -> None:
        """An image that takes over `seconds` fails, before the engine would count as hung."""
        self._seconds = seconds
        self._deadline = 0.0
        assert checkpoint.model.vision is not None
        self.vision = checkpoint.model.vision
        self._checkpoint = checkpoint
        self._pool = pool
        self._dtype = dtype
        self._device = pool.memory.device
        self._loading: Future[nn.Module] | None = None
        self._encoder: _Encoder | None = None

    def is_loaded(self, timeout: float | None = 0.0) -> bool:
        """Reads the tower in a thread, so that streams go on meanwhile. Only this thread touches the device."""
        if self._encoder is None:
            self._loading = loading = self._loading or self._start_loading()
            try:
                loading.exception(timeout)
            except TimeoutError:
                return False
            self._loading = None  # after a failure, the next image tries again
            with _failing_alone("The vision tower could not be loaded"):
                self._encoder = _Encoder(loading.result()).to(self._device)
            on_one_dnn = self._device.type == "cpu" and self._dtype == torch.float32 and mkldnn.is_available()
            for module in self._encoder.modules():
                if type(module) is nn.Linear:
                    module.register_forward_pre_hook(self._check_deadline)
                    module.__class__ = _OneDnnLinear if on_one_dnn else nn.Linear
        return True

    @torch.inference_mode()
    def encode(self, pixels: PixelFile, slot: int, changes: Sequence[TowerTensor]) -> Tensor:
        encoder = self._encoder
        assert encoder is not None
        self._deadline = time.monotonic() + self._seconds
        modules: dict[str, dict[str, Any]] = defaultdict(dict)
        for place in changes:
            modules[f"model.{place.path}"][place.part] = self._pool.tower_tensor(slot, place)
        replaced = {path: parts["values"] for path, parts in modules.items() if "values" in parts}
        with _failing_alone("The vision tower cannot take this image"), ExitStack() as hooks:
            for path, parts in modules.items():
                if path not in replaced:
                    hooks.enter_context(encoder.get_submodule(path).register_forward_hook(partial(_add_delta, **parts)))
            inputs = {name: tensor.to(self._device) for name, tensor in _read(pixels).items()}
            return functional_call(encoder, replaced, (), inputs).to("cpu", self._dtype)

    def _check_deadline(self, module: nn.Module, inputs: object) -> None:
        if time.monotonic() > self._deadline:
            message = f"The vision tower takes over {self._seconds:g} s on this image (half of --step-timeout)."
            raise InvalidArgument(f"{message} Make it smaller.", "IMAGE_TOO_LARGE")

    def _start_loading(self) -> Future[nn.Module]:
        loading: Future[nn.Module] = Future()

        def load() -> None:
            try:
                loading.set_result(self._checkpoint.load(self._dtype))
            except Exception as error:  # it is raised again in the engine's thread
                loading.set_exception(error)

        threading.Thread(target=load, name="load-tower", daemon=True).start()
        return loading


def _add_delta(
    module: Any, inputs: tuple[Tensor], y: Tensor, a: Tensor, b: Tensor, scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    if convolve := _CONVOLUTIONS.get(type(module)):
        low = convolve(inputs[0], a.view(-1, *module.weight.shape[1:]), None, module.stride, module.padding)
        low, outputs = low.movedim(1, -1), y.movedim(1, -1).contiguous()
    else:
        low, outputs = functional.linear(inputs[0], a), y.contiguous()
    outputs.view(-1, b.shape[1]).addmm_((low * scale).to(b.dtype).flatten(0, -2), b)
    if bias is not None:
        outputs += bias
    return outputs.movedim(-1, 1).contiguous() if convolve else outputs


def _read(pixels: PixelFile) -> dict[str, Tensor]:
    """Opens the file by a descriptor of our own, once that is known to be the right file."""
    try:
        descriptor = os.open(pixels.path, os.O_PATH)
    except FileNotFoundError:
        raise Cancelled("The caller has left.") from None
    try:
        own_path = f"/proc/self/fd/{descriptor}"
        if os.fstat(descriptor).st_ino != pixels.inode or not os.readlink(own_path).startswith("/memfd:"):
            raise Cancelled("The caller has left.")
        return load_file(own_path)
    finally:
        os.close(descriptor)


@contextmanager
def _failing_alone(what: str) -> Iterator[None]:
    """Turns transformers' errors into those of a request. A fault of the device also fails the engine's next step."""
    try:
        yield
    except LoradockError:
        raise
    except torch.OutOfMemoryError:
        message = f"{what}: the device has too little memory. Send a smaller image, or lower --gpu-memory-fraction."
        raise ResourceExhausted(message, "IMAGE_TOO_LARGE") from None
    except Exception as error:
        log.exception("%s.", what)
        raise FailedPrecondition(f"{what}: {shortened(str(error))}.", "TOWER_FAILED") from None
