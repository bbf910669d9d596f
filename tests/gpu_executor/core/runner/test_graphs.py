"""A graph is captured once, on a step of pure padding, and must then be right for every step of its size."""

from array import array
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_executor.core.runner.graphs import GraphShapes
from gpu_executor.core.runner.hardware import Hardware
from gpu_executor.core.runner.inputs import Layout
from gpu_executor.core.runner.shapes import StepShape, Variant
from gpu_executor.core.runner.step import MAX_SAVES, Chunk, EngineLimits, StateRoute, Step, pages_for
from gpu_executor.protocol import Sampling
from loradock.model.description import AttentionKind
from loradock_kernels import candidates
from loradock_kernels.choices import Choices
from testkit.engine import LocalEngine
from testkit.models import PROJECTIONS, make_adapter, make_model
from tests.support.four_bit import make_pair
from tests.support.recording import Streams, kernels_replaced_by

INTERPRETED = Hardware(torch.device("cpu"), "interpreter", triton=True, fp8=True)
PROMPT = list(range(40, 60))
ROUTERS = {"qwen3_moe": "gate", "qwen3_5_moe_text": "gate", "gpt_oss": "router", "gemma4_text": "router.proj"}
NEWER = ["gemma3_text", "gemma4", "gemma4_text", "gpt_oss", "ministral3"]
GREEDY = Sampling(1)
KIND = AttentionKind(32, 8, 128, window=0)
CHOICES = Choices(Hardware.card(torch.device("meta"), "H100", (9, 0)).chip, torch.bfloat16)


def make_mix(folder, model):
    """Adapters of three ranks and two types, and one that needs the graphs with extras: name to folder and FP8."""
    router = ROUTERS.get(model.name)
    targets = PROJECTIONS[:4] if router else PROJECTIONS
    if model.name == "gemma4":
        targets = r".*language_model.*(_proj|per_layer_.*(gate|projection))"
    if "qwen3_5" in model.name:
        targets = [*targets, "in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "shared_expert_gate"]
    extras = {"target_modules": ["v_proj", "lm_head"], "trainable_token_indices": [41], "modules_to_save": ["norm"]}
    narrow = ["k_proj"]
    if model.name == "gemma4":  # its tower has modules of these names too
        extras = {"target_modules": ["lm_head"], "modules_to_save": ["per_layer_projection_norm"]}
        narrow = ["per_layer_projection"]
    if router:
        extras["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj", f"{router}.weight"]
    return {
        "wide": (make_adapter(folder / "wide", model, seed=1, r=32, target_modules=targets), False),
        "fp8": (make_adapter(folder / "fp8", model, seed=2, target_modules=targets), True),
        "narrow": (make_adapter(folder / "narrow", model, seed=3, r=4, target_modules=narrow), False),
        "extras": (make_adapter(folder / "extras", model, seed=4, r=4, **extras), False),
    }


def run_traffic(engine, mix):
    """With two slots, so that each changes its adapter, rank and type between replays of one graph."""
    answers = []
    for name, (folder, fp8) in mix.items():
        engine.add(name, folder, fp8=fp8)
    for batch in ([("wide", 3), ("fp8", 1), (None, 2)], [("narrow", 18), ("wide", 1)], [("extras", 2), ("fp8", 4)]):
        answers += [(name, engine.submit(PROMPT[:length], name, max_tokens=2)) for name, length in batch]
        engine.run()
    return [*answers, (None, engine.generate(PROMPT[:2], max_tokens=2))]


def assert_same(answers, others, tolerance=1e-3):
    for (_, answer), (_, other) in zip(answers, others, strict=True):
        assert (answer.reason, answer.tokens) == ("length", other.tokens)
        assert answer.logprobs == pytest.approx(other.logprobs, abs=tolerance)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("model_type", "four_bit"),
    [
        ("qwen3", None),
        ("qwen3_moe", None),
        pytest.param("qwen3_moe", "gptq act-order", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe_text", None, marks=pytest.mark.slow),
        *(pytest.param(model_type, None, marks=pytest.mark.slow) for model_type in NEWER),
    ],
)
def test_kernels_replayed_from_graphs_launch_alike_and_equal_torch_and_peft(
    model_type, four_bit, tmp_path, monkeypatch, check, poisoned_memory
):
    # The last layer drops the tokens that are not sampled, so it takes two for a prompt to reach experts.
    depth = {"num_hidden_layers": 1} if model_type == "qwen3" else {}
    model = make_model(tmp_path / model_type, model_type, **depth)
    mix = make_mix(tmp_path, model)
    served = model
    if four_bit:
        served, model = make_pair(tmp_path / "pair", model, four_bit)
    limits = {"max_batch": 3, "max_slots": 2, "max_step_tokens": 20, "max_rank": 32}
    eager = run_traffic(LocalEngine(served, **limits), mix)

    streams, captured, replays = Streams(), [], []
    monkeypatch.setattr(torch, "get_device_module", lambda device: streams)

    def capture(forward):
        graph = streams.record(forward)
        captured.append(graph)

        def replay():
            assert streams.record(forward).launches == graph.launches  # as they would be for the step now in place
            replays.append(graph)
            graph.replay(side_streams_first=len(replays) % 2)

        return replay

    engine = LocalEngine(served, INTERPRETED, **limits)
    with kernels_replaced_by(lambda *args, **kwargs: None):  # warming up only compiles
        engine.runner.prepare(capture)
    graphs = len(captured)
    answers = run_traffic(engine, mix)

    assert_same(answers, eager)
    for name, answer in answers:
        if name != "fp8":
            check(answer, name and mix[name][0], model)
    counters = engine.engine.counters
    assert counters.graph_steps == counters.steps == len(replays) > len(set(replays))
    # Only the steps with the extras adapter may have waited for their graphs.
    assert counters.evictions >= 3 and len(captured) - graphs <= 2
    # Each delta is made beside its base GEMM, on the other stream.
    kernels = [name for graph in replays for name, _ in graph.launches if isinstance(name, tuple)]
    assert {stream for name, stream, _ in kernels if name == "_expand_tiles"} > {0}
    assert any(name == "_four_bit_matmul" for name, _, _ in kernels) == bool(four_bit)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", *NEWER])
@pytest.mark.parametrize("device", ["cuda"])
def test_cuda_graphs_equal_eager_launches_and_peft(model_type, start, check, tmp_path):
    model = make_model(tmp_path / model_type, model_type)
    mix = make_mix(tmp_path, model)
    replaying, eager = (start(model=model, max_slots=2, cuda_graphs=graphs) for graphs in (True, False))
    answers = run_traffic(replaying, mix)
    assert_same(answers, run_traffic(eager, mix))
    for name, answer in answers:
        if name != "fp8":
            check(answer, name and mix[name][0], model)
    assert replaying.engine.counters.graph_steps == replaying.engine.counters.steps
    assert eager.engine.counters.graph_steps == 0


def test_batch_limit_between_two_graph_sizes_runs_full_and_padding_changes_nothing(start, device, check, tiny_adapters):
    engine = start(tiny_adapters, max_batch=50, max_step_tokens=200)
    if device == "cpu":
        engine.runner.prepare(lambda forward: forward)  # pads every step as a graph would
    names = [[None, "a", "b", "c"][n % 4] for n in range(50)]
    answers = [engine.submit(range(n, n + 1 + n % 3), name, max_tokens=6 + n % 9) for n, name in enumerate(names)]
    fullest = 0
    while engine.open:
        engine.turn()
        fullest = max(fullest, len(engine.engine.scheduler.running))
    counters = engine.engine.counters
    assert fullest == 50 and counters.graph_steps == counters.steps
    for name, answer in zip(names, answers, strict=True):
        check(answer, tiny_adapters.get(name))


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """The kernels and grids that a step of a 2-layer MoE launches from its graph, by the requests' slots."""
    model = make_model(tmp_path_factory.mktemp("moe"), "qwen3_moe")
    runner = LocalEngine(model, INTERPRETED, quantization="fp8", max_step_tokens=128).runner
    with kernels_replaced_by(lambda *args, **kwargs: None):
        runner.prepare(lambda forward: forward)

    def launched(slots, length=1, extras=False, experts=False, sampling=GREEDY):
        found = []
        chunks = [Chunk(slot, row, 0, [1] * length, array("i", range(8)), sampling) for row, slot in enumerate(slots)]
        with kernels_replaced_by(lambda kernel, *args, grid, **kwargs: found.append((kernel.fn.__name__, grid))):
            assert runner.sample(runner.forward(Step(chunks, extras, experts))).replayed
        return found

    return launched


def names(launched):
    return [name for name, _ in launched]


@pytest.mark.interpreter
def test_a_step_launches_only_what_its_adapters_and_requests_use(launches):
    def adapter_kernels(*args, **kwargs):
        found = names(launches(*args, **kwargs))
        return Counter(name for name in found if name.startswith(("_shrink", "_replace", "_split")))

    assert adapter_kernels([-1] * 32) == {}
    assert adapter_kernels([0] * 32) == {"_shrink_tiles": 4}
    assert adapter_kernels(range(32)) == {"_shrink_vectors": 4}
    assert adapter_kernels([0] * 32, extras=True) == {"_shrink_tiles": 5, "_replace_logits": 1}
    assert adapter_kernels([0] * 32, experts=True) == {"_shrink_tiles": 6, "_shrink_vectors": 4}
    # A prompt's rows share tiles in the first layer's experts. The last layer's see only the sampled token.
    assert adapter_kernels([0], 100, experts=True) == {"_shrink_tiles": 8, "_split_by_slot": 1, "_shrink_vectors": 2}
    assert "_find_thresholds" not in names(launches([0], sampling=Sampling(1, temperature=1)))
    assert "_find_thresholds" in names(launches([0], sampling=Sampling(1, temperature=1, top_p=0.9)))


@pytest.mark.interpreter
def test_fp8_activations_take_no_launch_of_their_own(launches):
    assert "_quantize" not in names(launches([0] * 32))
    assert names(launches([0], 100)).count("_quantize") == 1  # for the last layer's sampled tokens


@pytest.mark.interpreter
def test_grids_follow_the_number_of_adapters_and_the_last_layer_runs_on_output_tokens(launches):
    def first_grid(kernel, *args):
        return next(grid for name, grid in launches(*args) if name == kernel)

    assert first_grid("_expand_tiles", sorted([*range(8)] * 4))[0] == 9
    assert first_grid("_expand_tiles", sorted([*range(16)] * 2))[0] == 24
    assert first_grid("_expand_vectors", range(32))[0] == 32
    with_experts = [grid[0] for name, grid in launches([0], 100, experts=True) if name == "_expand_tiles"]
    assert max(with_experts) <= 10  # with room for 64 adapters it would be 196
    assert [grid[0] for name, grid in launches([0], 100) if name == "_route"] == [128, 64]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.data(), st.integers(1, 80), st.integers(1, 80), st.booleans(), st.booleans())
def test_every_step_has_a_graph_whose_tables_hold_it(data, max_batch, max_slots, extras, experts):
    vectors = data.draw(st.sampled_from([CHOICES.vectors(), *candidates.VECTORS]))
    limits = EngineLimits(max_batch, max_slots, 2048, 4096, 10_000, states=max_batch + 2)
    count = data.draw(st.integers(1, max_batch))
    distinct = data.draw(st.integers(1, max_slots))
    base = data.draw(st.integers(0, count - 1))
    longest = data.draw(st.sampled_from([1, 2048 // count]))
    slots = sorted([-1] * base + [n % distinct for n in range(count - base)])
    sampling = Sampling(1, temperature=1, top_k=3)
    chunks = []
    for row, slot in enumerate(slots):
        ids = [0] * data.draw(st.integers(1, longest))
        stops = sorted(data.draw(st.sets(st.integers(1, len(ids)), max_size=MAX_SAVES)))
        states = StateRoute(row, row, tuple((stop, 0) for stop in stops))
        position = data.draw(st.integers(0, 2000))
        chunks.append(Chunk(slot, row, position, ids, array("i", range(256)), sampling, states=states))
    shape = StepShape.of(Step(chunks, extras, experts), vectors)
    padded = GraphShapes(limits, True, vectors).padded(shape)
    assert padded.tokens >= shape.tokens and padded.samples >= shape.samples and padded.variant.covers(shape.variant)
    for one in (shape, padded):
        layout = Layout(one, limits, CHOICES, [KIND])
        packed = torch.frombuffer(layout.pack(chunks), dtype=torch.int32)  # refuses what a section cannot hold
        assert layout.attention[KIND].tiles.view(packed)[:, 2].sum() == shape.tokens
        assert layout.sequences.view(packed)[:, -2].sum() == shape.tokens
        assert layout.sequence_tiles.view(packed)[:, 1:3].diff().sum() == shape.tokens
        adapted = sum(len(chunk.ids) for chunk in chunks if chunk.slot >= 0)
        assert layout.tiles.view(packed)[:, 2].sum() == (0 if one.variant.vectors else adapted)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.data(), st.integers(1, 80), st.sampled_from([32, 100, 192]), st.sampled_from([40, 512, 8192]), st.booleans())
def test_every_step_with_drafts_has_a_graph_with_enough_outputs(data, max_batch, spare, step_tokens, on_cpu):
    limits = EngineLimits(max_batch, 64, step_tokens, 4096, 10_000, spare_samples=spare)
    tokens = data.draw(st.integers(2, min(limits.max_samples, step_tokens, 64 if on_cpu else 2048)))
    requests = data.draw(st.integers(1, min(max_batch, 64, tokens - 1)))
    shape = StepShape(tokens, tokens, False, Variant(requests))
    padded = GraphShapes(limits, False, CHOICES.vectors(), on_cpu).padded(shape)
    assert tokens <= padded.samples <= limits.max_samples and padded.variant.covers(shape.variant)


DECODERS = st.tuples(st.integers(-1, 2), st.integers(0, 700), st.sampled_from([None, 0.0, 0.7, 1.0]), st.booleans())


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(DECODERS, min_size=1, max_size=4), st.lists(st.tuples(st.integers(0, 3), st.none() | DECODERS)))
def test_a_decode_step_is_packed_alike_whatever_was_packed_before(requests, changes):
    def layout():
        shape = StepShape(4, 4, True, Variant(3, extras=True))
        kinds = (KIND, KIND._replace(window=40))
        return Layout(shape, EngineLimits(4, 3, 64, 1024, 256, window=40, states=9), CHOICES, kinds)

    def chunk(row, step, slot, position, temperature, on_device):
        sampling = None if temperature is None else Sampling(1, temperature, top_p=temperature or 1, seed=slot)
        pages = array("i", range(row, row + pages_for(position + step + 1)))
        ids = (~row if on_device else step,)
        states = StateRoute(position % 9, row)
        return Chunk(slot, row, position + step, ids, pages, sampling, window_page_table=pages[::-1], states=states)

    used = layout()
    for step, (row, newcomer) in enumerate(changes):
        requests[row % len(requests)] = newcomer or requests[row % len(requests)]
        chunks = sorted(chunk(row, step, *request) for row, request in enumerate(requests))
        assert used.pack(chunks) == layout().pack(chunks)
