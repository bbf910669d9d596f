"""What a compiled kernel's machine code says about its speed, read with the tools that Triton ships."""

import re
import subprocess
import tempfile
from collections import Counter

import triton

_INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", re.MULTILINE)


def describe(kernel, disassemble):
    """Plain data: the kernel's name and constants, its resources, and how often each instruction stands in it."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = _output(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name)
        code = ""
        if disassemble:
            code = _output(triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", cubin.name)
    source = kernel.src
    names = source.fn.arg_names
    return {
        "name": kernel.name,
        "constants": {names[path[0]]: value for path, value in source.constants.items() if len(path) == 1},
        "fp8": "fp8e4nv" in str([kind for name, kind in source.signature.items() if name in ("x", "cache", "narrow")]),
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "instructions": Counter(_INSTRUCTION.findall(code)),
    }


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
