"""Takes out of a schema the rules that are enforced beside llguidance, and refuses those that nothing could hold.

The engine counts a string's characters (`grammar/string_limits.py`), and the front drops a set's repeats (`sets.py`).
Neither knows which branch of a union the answer has taken, so a rule is lifted only where all branches agree.
"""

import json
import re
from dataclasses import dataclass, field

from gpu_executor.front.structure.keys import check_shared_patterns
from gpu_executor.front.structure.locations import Branch, SchemaLocation, has_unique_items, mapping, root_location
from gpu_executor.front.structure.schemas import STRING_RULES, Schema, listed_values, subschemas
from gpu_executor.grammar.json_cursor import NO_LIMITS, LimitNode

MAX_COUNTED_LENGTH = 16_384  # of all the different strings of a schema whose characters llguidance counts itself
MAX_KEY_CHOICES = 1000  # the parser keeps a few items for each key that may come next
_MAX_LOCATIONS = 20_000
_LEAST_AT_ROOT = 256  # the token that opens a root string is not measured, so the limit must exceed any token
# Any start of a match is a match, so a string that is stopped at its limit still fits.
_RUN_OF_ONE_CLASS = re.compile(r"\^(?:\[(?:[^\]\[\\]|\\.)+\]|\\[dDsSwW]|\.)[*+]\$")
_REPEAT = re.compile(r"[{,](\d{1,9}),?\}")
_LIFTED_OR_CHECKED = ("maxLength", "minLength", "pattern", "uniqueItems", "minProperties", "patternProperties")


@dataclass(frozen=True)
class Lifted:
    schema: Schema  # for llguidance
    root: int = NO_LIMITS  # the index of its node
    counted_length: int = 0  # how many characters llguidance may have to count in one answer


@dataclass
class _Visit:
    location: SchemaLocation
    members: dict[str, int] = field(default_factory=dict)
    other_members: int = 0
    items: list[int] = field(default_factory=list)

    @property
    def children(self) -> list[int]:
        return [*self.members.values(), self.other_members, *self.items]


def lift_rules(schema: Schema, nodes: list[LimitNode]) -> Lifted:
    """Adds the schema's nodes to `nodes`. Raises ValueError, with the keyword, for a rule that could fail halfway."""
    has_rules = any(keyword in part for part in subschemas(schema) for keyword in _LIFTED_OR_CHECKED)
    if not has_rules and sum(len(mapping(part, "properties")) for part in subschemas(schema)) <= MAX_KEY_CHOICES:
        return Lifted(schema)
    schema = json.loads(json.dumps(schema))  # no part is shared then
    parts = list(subschemas(schema))
    visits = None if any("$id" in part for part in parts[1:]) else _visit_all(root_location(schema))
    if visits is None:  # llguidance gets every rule, and names what it lacks
        return Lifted(schema, NO_LIMITS, _checked_counted_length([(part,) for part in parts]))
    for visit in visits:
        _check_set(visit.location)
        _check_objects(visit.location.branches_of("object"))
    limits = _lift_lengths(visits)
    counted = _checked_counted_length([branch for visit in visits for branch in visit.location.branches_of("string")])
    for part in parts:
        if part.get("uniqueItems") is True:
            del part["uniqueItems"]
    return Lifted(schema, _add_nodes(visits, limits, nodes), counted)


def _visit_all(root: SchemaLocation) -> list[_Visit] | None:
    """Returns each distinct location once, the root first. Returns None if they cannot all be known."""
    visits: list[_Visit] = []
    indices: dict[SchemaLocation, int] = {}

    def index_of(location: SchemaLocation) -> int:
        if location not in indices:
            indices[location] = len(visits)
            visits.append(_Visit(location))
        return indices[location]

    index_of(root)
    for visit in visits:
        location = visit.location
        if not location.is_known or len(visits) > _MAX_LOCATIONS:
            return None
        visit.members = {key: index_of(location.member(key)) for key in sorted(location.keys)}
        visit.other_members = index_of(location.member(None))
        visit.items = [index_of(location.item(index)) for index in range(location.prefix_length + 1)]
    return visits


def _check_set(location: SchemaLocation) -> None:
    if not location.is_set:
        return
    branches = location.branches_of("array")
    if not all(map(has_unique_items, branches)):
        raise ValueError(
            "`uniqueItems` is in only some of the branches that allow an array at one place. Put it in all."
        )
    if location.prefix_length or any(_count(branch, "minItems") > 1 for branch in branches):
        raise ValueError("`uniqueItems` cannot be combined with `prefixItems`, or with a `minItems` over 1.")


def _check_objects(branches: list[Branch]) -> None:
    choices = 0
    for branch in branches:
        check_shared_patterns(branch)
        required = {str(key) for part in branch if isinstance(part.get("required"), list) for key in part["required"]}
        choices += max(1, len({key for part in branch for key in mapping(part, "properties")} - required))
        is_closed = any(
            part.get("additionalProperties") is False and "patternProperties" not in part for part in branch
        )
        if not is_closed and _count(branch, "minProperties") > len(required) + 1:
            raise ValueError(
                "`minProperties` may exceed the required keys by only 1, since a free key could be repeated."
            )
    if choices > MAX_KEY_CHOICES:
        raise ValueError(
            f"an object has {choices:,} optional `properties` and `anyOf` branches, and the limit is "
            f"{MAX_KEY_CHOICES:,}. Require some, or split the object."
        )


def _lift_lengths(visits: list[_Visit]) -> list[int | None]:
    """Removes each `maxLength` that its locations' limits imply. Returns the limit for each of the visits."""
    limits = [_limit(visit.location) for visit in visits]
    if limits[0] is not None and limits[0] < _LEAST_AT_ROOT:
        limits[0] = None
    kept: set[int] = set()
    bounded: list[list[Schema]] = []
    for visit, limit in zip(visits, limits, strict=True):
        bounded.append([])
        for branch in visit.location.branches_of("string"):
            for part in (part for part in branch if "maxLength" in part):
                bounded[-1].append(part)
                if limit is None or not _can_end_anywhere(branch) or _count([part], "maxLength") < max(limit, 1):
                    kept.add(id(part))
    for parts in bounded:
        parts[:] = [part for part in parts if id(part) not in kept]
        for part in parts:
            part.pop("maxLength", None)
    return [limit if parts else None for limit, parts in zip(limits, bounded, strict=True)]


def _limit(location: SchemaLocation) -> int | None:
    """Returns the length that no string at the location may exceed, whichever branch it takes."""
    longest = []
    for branch in location.branches_of("string"):
        bounds = [part["maxLength"] for part in branch if type(part.get("maxLength")) is int]
        for values in filter(None, map(listed_values, branch)):
            bounds.append(max(len(value) for value in values if isinstance(value, str)))
        if not bounds:
            return None
        longest.append(min(bounds))
    return max(longest, default=None)


def _can_end_anywhere(branch: Branch) -> bool:
    if any(keyword in part for part in branch for keyword in ("format", "enum", "const")):
        return False
    patterns = [str(part["pattern"]) for part in branch if "pattern" in part]
    least = _count(branch, "minLength")
    has_room = all(least <= _count([part], "maxLength") for part in branch if "maxLength" in part)
    return has_room and all(map(_RUN_OF_ONE_CLASS.fullmatch, patterns))


def _checked_counted_length(branches: list[Branch]) -> int:
    """Strings under the same rules share their lexer states, so they count once."""
    lengths = {}
    for branch in branches:
        if not any(map(listed_values, branch)):
            rules = [(keyword, str(part[keyword])) for part in branch for keyword in STRING_RULES if keyword in part]
            repeats = [int(count) for part in branch for count in _REPEAT.findall(str(part.get("pattern", "")))]
            key = frozenset(rule for rule in rules if rule[0] not in ("$ref", "allOf"))
            lengths[key] = max(_count(branch, "minLength"), _count(branch, "maxLength"), *repeats)
    total = sum(lengths.values())
    if total > MAX_COUNTED_LENGTH:
        raise ValueError(
            f"its counted lengths add up to {total:,}, and the limit is {MAX_COUNTED_LENGTH:,}. These are `minLength`, "
            "repeats in a `pattern`, and `maxLength` beside a `pattern` or a `format` or where another branch allows "
            "a longer string. Lower them, or leave them out."
        )
    return total


def _count(parts: Branch | list[Schema], keyword: str) -> int:
    """Returns the largest count that the parts give the keyword, or 0."""
    return max((part[keyword] for part in parts if type(part.get(keyword)) is int), default=0)


def _add_nodes(visits: list[_Visit], limits: list[int | None], nodes: list[LimitNode]) -> int:
    """Adds a node for each location that has a limit at or below it. Returns the root's index."""
    parents: list[list[int]] = [[] for _ in visits]
    for index, visit in enumerate(visits):
        for child in visit.children:
            parents[child].append(index)
    needed = [index for index, limit in enumerate(limits) if limit is not None]
    numbers = {index: len(nodes) + number for number, index in enumerate(needed)}
    for index in needed:
        for parent in parents[index]:
            if parent not in numbers:
                numbers[parent] = len(nodes) + len(needed)
                needed.append(parent)
    for index in needed:
        visit = visits[index]
        other = numbers.get(visit.other_members, NO_LIMITS)
        members = {key: numbers.get(child, NO_LIMITS) for key, child in visit.members.items()}
        items = [numbers.get(child, NO_LIMITS) for child in visit.items]
        nodes.append(LimitNode(limits[index], {key: n for key, n in members.items() if n != other}, other, items))
    return numbers.get(0, NO_LIMITS)
