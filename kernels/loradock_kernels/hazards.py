"""Finds a known fault of NVIDIA's assembler in a kernel's machine code.

Hopper's `wgmma` runs on after it is issued. If its left operand is in registers, those must stay as they are until the
kernel has waited for it. ptxas 12.8 sometimes reuses them before that. The result is a race, which a comparison of
values can miss (Triton's issues 9433 and 11781).
"""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton

_LABEL = re.compile(r"^(\.L\w+):")
_INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]+)\*/\s+(@\S+\s+)?([\w.]+)\s*([^;]*);")
_REGISTER = re.compile(r"R(\d+)")
_OPERAND_REGISTERS = 4  # of a `wgmma`'s left operand, in each thread
_MOST_GROUPS = 8  # no kernel waits with more groups in flight, so older ones need not be told apart
_READ_FIRST_OPERAND = {"BAR", "BRX", "CALL", "NANOSLEEP", "RET", "WARPSYNC"}
_WRITE_AFTER_PREDICATE = {"ATOM", "ATOMG", "LOP3", "SHFL"}
_WIDTHS = {"128": 4, "64": 2, "WIDE": 2, "CS2R": 2, "4": 4, "2": 2, "HMMA": 4, "QMMA": 4}  # by a part of the opcode

# For each register that a running `wgmma` reads: the number of groups that have been committed since it was issued.
_InFlight = dict[int, int]


class _Instruction(NamedTuple):
    address: str
    conditional: bool
    opcode: list[str]  # the name, and then its modifiers
    operands: list[str]

    def __str__(self) -> str:
        return f"{self.address}: {'.'.join(self.opcode)} {', '.join(self.operands)}"


def find_hazards(kernel: Any) -> list[str]:
    """Returns the instructions of a compiled Triton kernel that write a register which a `wgmma` may still read."""
    if "wgmma" not in kernel.asm["ptx"]:
        return []
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", cubin.name]
        return hazards_in(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def hazards_in(listing: str) -> list[str]:
    """Follows every path through nvdisasm's listing, until what is in flight at each instruction stops growing."""
    code, labels = _parse(listing)
    before: dict[int, _InFlight] = {0: {}}
    pending = [0]
    while pending:
        index = pending.pop()
        after = _advance(before[index], code[index])
        for successor in _successors(code, labels, index):
            known = before.get(successor)
            merged = after | {register: min(age, after.get(register, age)) for register, age in (known or {}).items()}
            if merged != known:
                before[successor] = merged
                pending.append(successor)
    return [str(code[index]) for index in sorted(before) if before[index].keys() & _written(code[index])]


def _parse(listing: str) -> tuple[list[_Instruction], dict[str, int]]:
    code: list[_Instruction] = []
    labels = {}
    for line in listing.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(code)
        elif found := _INSTRUCTION.match(line):
            address, predicate, opcode, operands = found.groups()
            code.append(_Instruction(address, bool(predicate), opcode.split("."), re.findall(r"[^,\s]+", operands)))
    return code, labels


def _successors(code: list[_Instruction], labels: dict[str, int], index: int) -> list[int]:
    _, conditional, (name, *_), operands = code[index]
    targets = [labels[label] for label in re.findall(r"\.L\w+", " ".join(operands))] if name in ("BRA", "CALL") else []
    leaves = name in ("EXIT", "RET") or (name == "BRA" and len(operands) == 1)
    if conditional or not leaves:
        targets.append(index + 1)
    return [target for target in targets if target < len(code)]


def _advance(in_flight: _InFlight, instruction: _Instruction) -> _InFlight:
    _, conditional, opcode, operands = instruction
    if opcode[0].endswith("GMMA"):
        if left := _REGISTER.fullmatch(operands[1]):
            in_flight = in_flight | dict.fromkeys(range(int(left[1]), int(left[1]) + _OPERAND_REGISTERS), 0)
        if "gsb0" in operands:  # it is the last of its group
            return {register: min(age + 1, _MOST_GROUPS) for register, age in in_flight.items()}
    elif opcode[:2] == ["WARPGROUP", "DEPBAR"] and not conditional:
        return {register: age for register, age in in_flight.items() if age <= int(operands[1], 0)}
    return in_flight


def _written(instruction: _Instruction) -> range:
    _, _, opcode, operands = instruction
    if opcode[0] in _READ_FIRST_OPERAND or opcode[0].endswith("GMMA"):
        return range(0)
    for operand in operands[: 2 if opcode[0] in _WRITE_AFTER_PREDICATE else 1]:
        if target := _REGISTER.fullmatch(operand):
            width = 1 if opcode[0] == "SHF" else max(_WIDTHS.get(part, 1) for part in opcode)
            return range(int(target[1]), int(target[1]) + width)
    return range(0)
