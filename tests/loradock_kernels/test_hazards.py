"""The scan for registers that are written while a `wgmma` still reads them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loradock_kernels.hazards import hazards_in

ISSUE = "HGMMA.64x128x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
WRITE = "PRMT R9, R2, 0x6240, R3"


def hazards(*lines):
    """The numbers of the lines that the scan names."""
    listing = [line if line.endswith(":") else f"    /*{n:04x}*/    {line} ;" for n, line in enumerate(lines)]
    return [int(found.partition(":")[0], 16) for found in hazards_in("\n".join(listing))]


def test_a_write_is_a_hazard_only_before_the_wait():
    assert hazards(WRITE, ISSUE, WRITE, WAIT, WRITE, "EXIT") == [2]


def test_a_write_in_the_next_turn_of_a_loop_is_found():
    assert hazards(".L_x_1:", WRITE, ISSUE, "@P0 BRA `(.L_x_1)", WAIT, "EXIT") == [1]
    assert hazards(".L_x_1:", WRITE, ISSUE, WAIT, "@P0 BRA `(.L_x_1)", "EXIT") == []


def test_a_wait_that_a_branch_can_skip_does_not_count():
    assert hazards(ISSUE, "@P0 BRA `(.L_x_2)", WAIT, ".L_x_2:", WRITE, "EXIT") == [4]
    assert hazards(ISSUE, "BRA `(.L_x_2)", WRITE, ".L_x_2:", WAIT, "EXIT") == []


@pytest.mark.parametrize(
    ("instruction", "writes"),
    [
        ("LDS.128 R5, [R2]", True),
        ("LDS.64 R6, [R2]", False),
        ("LDSM.16.M88.4 R5, [R2]", True),
        ("IMAD.WIDE R7, R2, R3, R4", True),
        ("SHFL.IDX PT, R11, R18, R17, 0x1f", True),
        ("ISETP.GE.AND P0, PT, R8, R9, PT", False),
        ("STS.128 [R2], R8", False),
        ("MOV R12, R8", False),
    ],
)
def test_it_knows_which_registers_an_instruction_writes(instruction, writes):
    assert hazards(ISSUE, instruction, WAIT, "EXIT") == [1] * writes


def test_an_operand_in_shared_memory_holds_no_register():
    assert hazards("HGMMA.64x128x16.F32.BF16 R24, gdesc[UR4], R24, gsb0", WRITE, WAIT, "EXIT") == []


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(["issue", "commit", "wait", "write"]), st.integers(0, 3)), max_size=14))
def test_straight_code_agrees_with_a_queue_of_groups(program):
    lines, expected, groups, current = [], [], [], set()
    for number, (kind, value) in enumerate(program):
        if kind == "wait":
            lines.append(f"WARPGROUP.DEPBAR.LE gsb0, {value:#x}")
            groups = groups[max(len(groups) - value, 0) :]
        elif kind == "write":
            lines.append(f"MOV R{4 * value + 1}, RZ")
            expected += [number] * (value in current.union(*groups))
        else:
            lines.append(f"HGMMA.64x64x16.F32 R32, R{4 * value}, gdesc[UR4], R32" + ", gsb0" * (kind == "commit"))
            current.add(value)
            if kind == "commit":
                groups, current = [*groups, current], set()
    assert hazards(*lines, "EXIT") == expected
