"""Says what an adapter's `response_template` may hold. The store warns by these rules, and executors refuse by them."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

MAX_TEMPLATE_LENGTH = 4096  # the longest of TRL's has under half of it
_MAX_COPIES = 32
_LEAST_COUNT = re.compile(r"\{(\d+)")
_COSTLY_FLAG = re.compile(r"\(\?[\w-]*[xfV]")  # verbose patterns hide their repeats; full case folding expands sets
_RECURSION = re.compile(r"\(\?(?:[R&0-9]|[+-][0-9]|P[>&])")


def check_tenant_template(template: Mapping[str, Any]) -> None:
    """Refuses what no time-out can stop: compiling unrolls repeats, and recursion fills memory."""
    text = json.dumps(template, ensure_ascii=False)
    if len(text) > MAX_TEMPLATE_LENGTH:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_TEMPLATE_LENGTH:,}.")
    if _COSTLY_FLAG.search(text) or _RECURSION.search(text):
        raise ValueError("its patterns may not be recursive, or set the flags x, f or V1.")
    least_counts = [*map(int, _LEAST_COUNT.findall(text)), *[1] * text.count(")+")]
    if math.prod(count + 1 for count in least_counts) > _MAX_COPIES:
        raise ValueError(f"its repeats multiply to over {_MAX_COPIES} copies. Use * in place of + and {{n}}.")
