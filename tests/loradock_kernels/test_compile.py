"""Every kernel variant that the engine launches compiles and launches for real GPUs, before it reports ready.

Without a card, machine code is the best judge of speed, so what has been gained there is kept here.
"""

import json
import os
import re
import subprocess
import sys
from typing import NamedTuple

import pytest

from testkit.programs import tool_folder
from tests.support.launcher import SHARED_MEMORY_KIB

pytestmark = [pytest.mark.compiles, pytest.mark.timeout(900)]

OLDEST = "3.6.0"  # its compiler accepts less than the later ones


class Build(NamedTuple):
    capability: int
    case: str
    triton: str = "installed"

    @property
    def judged(self):
        """Speed matters for full-size models in 16 bits or fewer, on the Triton that users get."""
        return self.triton != OLDEST and self.case not in ("dense-fp32", "dense-nf4-fp32", "demo", "odd-widths")


IN_CI = [
    Build(80, "experts", OLDEST),
    Build(89, "dense-fp8"),
    Build(90, "dense"),
    Build(100, "experts-blocks"),
    Build(120, "dense"),
]
SLOW = [
    *(Build(capability, "dense") for capability in (80, 89, 100)),
    *(Build(capability, "dense-fp8") for capability in (90, 100, 120)),
    *(Build(90, case) for case in ("experts", "experts-fp8", "experts-blocks", "dense-blocks", "70b-fp8")),
    *(Build(90, case) for case in ("demo", "odd-widths", "dense-fp16", "dense-fp32")),
    *(Build(90, case) for case in ("hybrid", "hybrid-fp8", "hybrid-experts")),
    Build(80, "dense-fp32"),
    *(Build(90, case, OLDEST) for case in ("dense", "dense-fp8", "experts-blocks")),
    *(Build(90, case) for case in ("dense-nf4", "dense-nf4-fp32", "experts-act-order")),
    Build(80, "dense-act-order", OLDEST),
    Build(89, "dense-nf4"),
    Build(120, "dense-nvfp4"),
    *(Build(90, case) for case in ("gemma3", "gemma4", "gemma4-fp8", "gemma4-small", "gemma4-experts")),
    *(Build(90, case) for case in ("gpt_oss-mxfp4", "ministral3", "phi4", "70b-ranks", "experts-ranks")),
    *(Build(89, case) for case in ("gemma4", "gpt_oss-mxfp4")),
    *(Build(80, case, OLDEST) for case in ("gemma4-small", "gpt_oss-mxfp4")),
]

# For each thread. The adapter kernels run beside the base GEMM, in the registers that it leaves.
REGISTERS = {
    "_expand_vectors": 64,
    "_shrink_vectors": 80,
    "_shrink_tiles": 168,
    "_expand_tiles": 168,
    "_add_norm": 64,
    "_activate": 104,
    "_merge": 96,
}
FP16_REGISTERS = {"_expand_tiles": 200}  # it rescales each GEMM, which takes a second accumulator
BASE_GEMMS = {"_grouped_matmul", "_four_bit_matmul"}
# These read weights or whole rows of activations, and are bound by that.
STREAMING = {*REGISTERS, *BASE_GEMMS, "_attend", "_find_thresholds", "_scan", "_combine", "_quantize"}
GEMMS = {"_shrink_tiles", "_expand_tiles", *BASE_GEMMS, "_attend", "_replace_logits"}
WIDE_LOAD = r"LDG(STS)?\..*128"
# Tensor-core instructions for tiles of 64 rows, by chip: for 16 bits, and for FP8.
LARGE_MMA = {80: ("HMMA", None), 89: ("HMMA", "QMMA"), 90: ("HGMMA", "QGMMA"), 100: ("UTCHMMA", "UTCQMMA")}
LARGE_MMA[120] = LARGE_MMA[89]


@pytest.fixture(
    scope="module",
    params=[*IN_CI, *(pytest.param(build, marks=pytest.mark.slow) for build in SLOW)],
    ids=lambda build: "-".join(map(str, build)),
)
def build(request):
    return request.param


@pytest.fixture(scope="module")
def report(build, pytestconfig):
    flags = ["--disassemble"] if build.judged else []
    arguments = ("tests.support.compile_check", str(build.capability), build.case, *flags)
    return run_without_gpu(pytestconfig, build.triton, *arguments)


def run_without_gpu(pytestconfig, triton, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    if triton == OLDEST:
        paths = [str(tool_folder(f"triton-{OLDEST}")), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.fixture
def kernels(build, report):
    if not build.judged:
        pytest.skip("only its compiling and launching are checked")
    return report["at_start"]


def shared_memory(capability):
    """What one block may use. sm_86 takes the launch settings of sm_80, and has less."""
    return SHARED_MEMORY_KIB[86 if capability == 80 else capability] * 1024


def count(kernel, pattern):
    return sum(number for instruction, number in kernel["instructions"].items() if re.match(pattern, instruction))


def failing(kernels, holds):
    return [(kernel["name"], kernel["constants"], kernel["registers"]) for kernel in kernels if not holds(kernel)]


def named(kernels, names):
    return [kernel for kernel in kernels if kernel["name"] in names]


def test_all_variants_launch_with_their_arguments_compile_at_start_and_fit_in_shared_memory(build, report):
    assert {*REGISTERS, "_attend", "_find_thresholds", "_scan"} <= {kernel["name"] for kernel in report["at_start"]}
    assert failing(report["at_start"], lambda kernel: kernel["shared"] <= shared_memory(build.capability)) == []
    assert report["afterwards"] == []


def test_no_kernel_overwrites_a_register_that_a_wgmma_still_reads(report):
    assert [(kernel["name"], kernel["hazards"]) for kernel in report["at_start"] if kernel["hazards"]] == []


def test_attention_fetches_keys_and_values_into_one_buffer_while_it_reads_another(kernels):
    narrow = [kernel for kernel in named(kernels, {"_attend"}) if kernel["constants"]["DIM"] <= 128]
    assert failing(narrow, lambda kernel: len([count for count in kernel["buffers"] if count >= 2]) >= 2) == []


def test_no_kernel_spills_and_each_keeps_its_register_budget(build, kernels):
    budget = REGISTERS | (FP16_REGISTERS if build.case.endswith(("fp16", "act-order")) else {})
    assert failing(kernels, lambda kernel: kernel["spilled"] == 0) == []
    assert failing(named(kernels, REGISTERS), lambda kernel: kernel["registers"] <= budget[kernel["name"]]) == []


def test_streaming_kernels_load_16_bytes_at_a_time(kernels):
    # A narrower block, such as a router's, has less than that for each thread.
    streaming = [kernel for kernel in named(kernels, STREAMING) if not is_narrow(kernel)]
    assert failing(streaming, lambda kernel: count(kernel, WIDE_LOAD) > 0) == []
    single_values = r"LDG\.E\.[US](8|16)"
    assert failing(streaming, lambda kernel: count(kernel, single_values) == 0) == []


def is_narrow(kernel):
    if kernel["name"] == "_expand_tiles":  # for a shared expert's gate, which has one column
        return kernel["constants"]["BLOCK"] == 16
    return kernel["name"].endswith("_vectors") and kernel["constants"]["BLOCK"] < 1024


def test_vector_kernels_keep_their_weights_out_of_shared_memory(kernels):
    assert failing(named(kernels, {"_expand_vectors"}), lambda kernel: kernel["shared"] == 0) == []
    # One sum for each warp is all that passes through it.
    assert failing(named(kernels, {"_shrink_vectors"}), lambda kernel: kernel["shared"] <= 4 * kernel["warps"]) == []


def test_gemms_run_on_the_chips_own_tensor_cores(build, kernels):
    gemms = named(kernels, GEMMS)
    assert failing(gemms, lambda kernel: count(kernel, r"\w*MMA") > 0) == []

    def uses_large_mma(kernel):
        wide, narrow = LARGE_MMA[build.capability]
        return count(kernel, narrow if kernel["name"] == "_grouped_matmul" and kernel["fp8"] else wide) > 0

    large = [kernel for kernel in gemms if {64, 128} & {*map(kernel["constants"].get, ("TILE", "BLOCK_M"))}]
    assert large
    assert failing(large, uses_large_mma) == []


on_each_chip = pytest.mark.parametrize(
    "chip",
    [
        (90, "installed"),
        *(pytest.param((capability, "installed"), marks=pytest.mark.slow) for capability in (80, 89, 100, 120)),
        pytest.param((90, OLDEST), marks=pytest.mark.slow),
    ],
    ids=str,
)


@on_each_chip
def test_a_delta_nets_kernels_compile_without_spills_and_run_prefill_on_tensor_cores(chip, pytestconfig):
    capability, triton = chip
    kernels = run_without_gpu(pytestconfig, triton, "tests.support.compile_delta_net", str(capability))
    assert failing(kernels, lambda kernel: kernel["shared"] <= shared_memory(capability)) == []
    assert failing(kernels, lambda kernel: kernel["spilled"] == 0 and not kernel["hazards"]) == []
    assert failing(kernels, lambda kernel: count(kernel, WIDE_LOAD) > 0) == []
    assert {kernel["name"] for kernel in kernels if count(kernel, r"\w*MMA")} == {"_delta_solve", "_delta_tiles"}


@on_each_chip
def test_the_kernels_of_gemma_and_gpt_oss_compile_without_spills_and_attend_on_tensor_cores(chip, pytestconfig):
    capability, triton = chip
    kernels = run_without_gpu(pytestconfig, triton, "tests.support.compile_windowed", str(capability))
    assert failing(kernels, lambda kernel: kernel["shared"] <= shared_memory(capability)) == []
    assert failing(kernels, lambda kernel: kernel["spilled"] == 0 and not kernel["hazards"]) == []
    assert failing(named(kernels, STREAMING), lambda kernel: count(kernel, WIDE_LOAD) > 0) == []
    assert {kernel["name"] for kernel in kernels if count(kernel, r"\w*MMA")} == {"_attend"}


def test_block_scales_are_fetched_ahead_like_the_weights(kernels):
    scaled = [
        kernel
        for kernel in named(kernels, {"_grouped_matmul"})
        if kernel["constants"]["SPAN"] < kernel["constants"]["K"]
    ]
    if not scaled:
        pytest.skip("has no block scales")
    assert failing(scaled, lambda kernel: count(kernel, "LDGSTS") > count(kernel, r"LDGSTS\..*128")) == []
