"""What a start does about the things that only a GPU has: pinned memory, graphs' memory and the 16-bit type."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from gpu_executor.core.model.config import read_config
from gpu_executor.core.runner import startup
from gpu_executor.core.runner.graphs import GraphShapes
from gpu_executor.core.runner.hardware import Hardware
from gpu_executor.core.runner.meter import MemoryMeter
from gpu_executor.settings import RuntimeSettings
from loradock.model_files import ModelFiles
from loradock.settings import GIB, MIB
from testkit.engine import LocalEngine
from testkit.shapes import GEMMA3_27B, LLAMA_8B, write_config


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_adapters_load_from_a_host_cache_that_cuda_will_not_pin(start, check, tiny_adapters, monkeypatch, caplog):
    register = torch.cuda.cudart().cudaHostRegister
    refusing = SimpleNamespace(cudaHostRegister=lambda address, size, flags: int(register(0, 0, flags)) or 1)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: refusing)  # which leaves a real error behind
    engine = start(tiny_adapters)
    assert not engine.runtime.host_cache_pinned and "could not pin the host cache" in caplog.text
    check(engine.generate(range(40, 60), "a"), tiny_adapters["a"])


@pytest.mark.parametrize(("error", "pinned"), [(0, True), (2, False)])
def test_a_refused_pin_is_a_warning(error, pinned, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostRegister=lambda *args: error))
    assert startup._pin(torch.zeros(8), torch.device("cpu")) == pinned
    assert ("could not pin" in caplog.text) != pinned


@pytest.mark.parametrize("neighbour", [0, 8 * GIB], ids=["alone", "beside a process that starts"])
def test_the_memory_of_all_graphs_is_worked_out_from_the_largest(neighbour, tiny_llama, monkeypatch):
    runtime = LocalEngine(tiny_llama, max_step_tokens=128).runtime
    shapes = GraphShapes(runtime.limits, False, runtime.kernels.choices.vectors())
    shared, each = 300 * MIB, 2 * MIB
    captured = []

    def free_and_total():
        others = neighbour * (len(captured) > len(shapes.largest()))
        return 80 * GIB - torch.cuda.memory_reserved() - each * len(captured) - others, 80 * GIB

    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: shared * bool(captured))
    monkeypatch.setattr(torch.cuda, "mem_get_info", free_and_total)
    assert runtime.runner.measure_graphs(captured.append, MemoryMeter()) == shared + each * len(shapes.all())
    assert len(captured) < len(shapes.all())


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_the_kv_cache_gets_what_the_graphs_leave(start, monkeypatch):
    def pages(graph_bytes):
        monkeypatch.setattr(startup, "_free_memory", lambda hardware: GIB)
        monkeypatch.setattr("gpu_executor.core.runner.runner.Runner.measure_graphs", lambda *args: graph_bytes)
        monkeypatch.setattr(MemoryMeter, "growth", lambda *args: 0)
        settings = {"kv_cache_size": None, "max_batch": 1, "max_slots": 1, "gpu_memory_fraction": 1}
        return start(**settings).runner.limits.kv_pages

    monkeypatch.setattr("gpu_executor.core.runner.memory._KV_BATCHES", 1 << 20)
    page_bytes = 16 * 512
    assert pages(700 * MIB) - pages(704 * MIB) == 4 * MIB // page_bytes


@pytest.mark.parametrize(("config", "dtype"), [(LLAMA_8B, torch.float16), (GEMMA3_27B, torch.bfloat16)])
def test_a_gemma_that_was_saved_in_float16_does_not_run_in_it_by_default(config, dtype, tmp_path):
    stored = read_config(ModelFiles(write_config(tmp_path, config | {"dtype": "float16"})))
    card = Hardware.card(torch.device("cuda"), "H100", (9, 0))
    settings = RuntimeSettings(model="any")
    assert startup._precision(settings, stored, card).dtype == dtype
    assert startup._precision(replace(settings, dtype="float16"), stored, card).dtype == torch.float16
