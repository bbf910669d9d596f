"""Finds the parts of a JSON schema that may apply at each location of a value, such as `.pets[].name`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from gpu_executor.structure.schemas import Schema, listed_values, target

# The parts that all apply to a value when it takes one branch of each union. An empty one allows any value.
Branch = tuple[Schema, ...]

_MAX_STEPS = 4096  # for one location, since unions multiply


class Location:
    """A location in the values of one schema. Its children are found when they are first asked for."""

    def __init__(self, root: Schema, starts: Sequence[Sequence[Any]] | None = None) -> None:
        """The value fits all the schemas of one of `starts`, which by default is the root alone."""
        self._root = root
        self._children: dict[str | int | None, Location] = {}
        branches = _expand([[root]] if starts is None else starts, root)
        self.is_known = branches is not None  # false if a reference leads nowhere, or the unions are too many
        self.branches: list[Branch] = [()] if branches is None else branches

    def branches_of(self, kind: str) -> list[Branch]:
        """Returns the branches that allow a value of this JSON type."""
        return [branch for branch in self.branches if all(_allows(part, kind) for part in branch)]

    @cached_property
    def kinds(self) -> frozenset[str]:
        """The JSON types that a value may have here. An integer counts as a number."""
        return frozenset(filter(self.branches_of, ("null", "boolean", "number", "string", "array", "object")))

    @cached_property
    def is_set(self) -> bool:
        return any(has_unique_items(branch) for branch in self.branches_of("array"))

    @cached_property
    def keys(self) -> frozenset[str]:
        """The keys that any branch lists."""
        parts = (part for branch in self.branches_of("object") for part in branch)
        return frozenset(key for part in parts for key in mapping(part, "properties"))

    @cached_property
    def prefix_length(self) -> int:
        """How many of an array's first items have schemas of their own."""
        return max((len(_prefix(part)) for branch in self.branches_of("array") for part in branch), default=0)

    def member(self, key: str | None) -> "Location":
        """Returns the location of an object's member. None stands for all keys that are not listed."""
        key = key if key in self.keys else None
        if key not in self._children:
            starts = [_member_schemas(branch, key) for branch in self.branches_of("object")]
            self._children[key] = Location(self._root, starts)
        return self._children[key]

    def item(self, index: int) -> "Location":
        index = min(index, self.prefix_length)
        if index not in self._children:
            starts = [[_item_schema(part, index) for part in branch] for branch in self.branches_of("array")]
            self._children[index] = Location(self._root, starts)
        return self._children[index]


def has_unique_items(branch: Branch) -> bool:
    return any(part.get("uniqueItems") is True for part in branch)


def mapping(part: Schema, keyword: str) -> dict[str, Any]:
    """Returns the keyword's object, or an empty one if the schema has none."""
    value = part.get(keyword)
    return value if isinstance(value, dict) else {}


def kind_of(value: Any) -> str:
    """Returns the JSON type of a value."""
    kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def _expand(starts: Sequence[Sequence[Any]], root: Schema) -> list[Branch] | None:
    """Follows references, `allOf` and unions. Returns None where that cannot be done."""
    branches: dict[frozenset[int], Branch] = {}
    waiting: list[tuple[Branch, tuple[Any, ...]]] = [((), tuple(start)) for start in starts]
    steps = 0
    while waiting:
        steps += 1
        if steps + len(waiting) > _MAX_STEPS:
            return None
        branch, rest = waiting.pop()
        if not rest:
            branches[frozenset(map(id, branch))] = branch
            continue
        part, rest = rest[0], rest[1:]
        if isinstance(part, tuple):  # the alternatives of a union
            waiting += [(branch, (alternative, *rest)) for alternative in part]
        elif isinstance(part, dict) and part and not any(part is other for other in branch):
            further = _further_parts(part, root)
            if further is None or len(further) + len(rest) > _MAX_STEPS // 16:
                return None
            waiting.append(((*branch, part), (*further, *rest)))
        elif part is not False:
            waiting.append((branch, rest))
    return list(branches.values())


def _further_parts(part: Schema, root: Schema) -> list[Any] | None:
    further: list[Any] = []
    if "$ref" in part:
        found = target(part["$ref"], root)
        if found is None:
            return None
        further.append(found)
    if isinstance(part.get("allOf"), list):
        further += part["allOf"]
    return further + [tuple(part[keyword]) for keyword in ("anyOf", "oneOf") if isinstance(part.get(keyword), list)]


def _allows(part: Schema, kind: str) -> bool:
    values = listed_values(part)
    if values and not any(kind_of(value) == kind for value in values):
        return False
    kinds = part.get("type", kind)
    kinds = kinds if isinstance(kinds, list) else [kinds]
    return kind in kinds or (kind == "number" and "integer" in kinds)


def _member_schemas(branch: Branch, key: str | None) -> list[Any]:
    """Patterns are the caller's and are not run here, so any of them may apply to a key, and so may none."""
    schemas: list[Any] = []
    for part in branch:
        patterned = tuple(mapping(part, "patternProperties").values())
        if key in mapping(part, "properties"):
            schemas += [part["properties"][key], (True, *patterned)]
        else:
            schemas.append((part.get("additionalProperties", True), *patterned))
    return schemas


def _prefix(part: Schema) -> list[Any]:
    prefix = part.get("prefixItems", part.get("items"))
    return prefix if isinstance(prefix, list) else []


def _item_schema(part: Schema, index: int) -> Any:
    prefix = _prefix(part)
    if index < len(prefix):
        return prefix[index]
    return part.get("additionalItems" if isinstance(part.get("items"), list) else "items", True)
