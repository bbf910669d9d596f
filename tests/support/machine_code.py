"""What compiled kernels' machine code says about their speed, read with the tools that Triton ships."""

import io
import itertools
import re
import subprocess
import tempfile
from collections import Counter

import triton
from elftools.elf.elffile import ELFFile

from loradock_kernels.hazards import find_hazards

_INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", re.MULTILINE)
_INSTRUCTION_BYTES = 16
_BUFFERS = re.compile(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x")  # of a block that a loop fetches ahead


def describe(kernels, disassemble=True):
    """Plain data: each kernel's name and constants, its resources, and how often each instruction stands in it."""
    counts = _count_instructions(kernels) if disassemble else [{}] * len(kernels)
    return [_resources(kernel) | {"instructions": count} for kernel, count in zip(kernels, counts, strict=True)]


def _resources(kernel):
    usage = _output(triton.knobs.nvidia.cuobjdump, kernel.asm["cubin"], "--dump-resource-usage")
    source = kernel.src
    names = source.fn.arg_names
    return {
        "name": kernel.name,
        "constants": {names[path[0]]: value for path, value in source.constants.items() if len(path) == 1},
        "fp8": "fp8e4nv" in str([kind for name, kind in source.signature.items() if name in ("x", "cache", "narrow")]),
        "hazards": find_hazards(kernel),
        "buffers": [int(count) for count in _BUFFERS.findall(kernel.asm["ttgir"])],
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
    }


def _count_instructions(kernels):
    """nvdisasm takes a third of a second to start, so it gets the code of all kernels as one run of bytes."""
    (chip,) = {re.search(r"\.target sm_(\w+)", kernel.asm["ptx"])[1] for kernel in kernels}
    codes = [_code(kernel) for kernel in kernels]
    listing = _output(triton.knobs.nvidia.nvdisasm, b"".join(codes), "--binary", f"SM{chip}", "--no-dataflow")
    instructions = _INSTRUCTION.findall(listing)
    lengths = [len(code) // _INSTRUCTION_BYTES for code in codes]
    assert len(instructions) == sum(lengths)
    remaining = iter(instructions)
    return [Counter(itertools.islice(remaining, length)) for length in lengths]


def _code(kernel):
    return ELFFile(io.BytesIO(kernel.asm["cubin"])).get_section_by_name(f".text.{kernel.name}").data()


def _output(tool, content, *flags):
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        return subprocess.run([tool.path, *flags, file.name], check=True, capture_output=True, text=True).stdout
