"""Finds the parts of a JSON schema that may apply at each location of a value, such as `.pets[].name`."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from gpu_executor.front.structure.schemas import Schema, listed_values, target

# The parts that all apply to a value when it takes one branch of each union. An empty one allows any value.
Branch = tuple[Schema, ...]

# The front follows a caller's schema in its event loop, and unions multiply. A step takes about 2 microseconds.
_MAX_STEPS = 100_000
_MAX_PARTS = 128  # in one branch
_KINDS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_ALL_KINDS = frozenset({*_KINDS.values(), "number"})


def root_location(schema: Schema) -> "SchemaLocation":
    return _Finder(schema).location([[schema]])


class SchemaLocation:
    """Stands for a location in the values of one schema. Its children are found when they are first asked for."""

    def __init__(self, finder: "_Finder", branches: list[Branch] | None) -> None:
        self.is_known = branches is not None  # false if a reference leads nowhere, or the unions are too many
        self._finder = finder
        self._children: dict[str | int | None, SchemaLocation] = {}
        self._by_kind: dict[str, list[Branch]] = {}
        for branch in [()] if branches is None else branches:
            for kind in _ALL_KINDS.intersection(*map(finder.kinds, branch)):
                self._by_kind.setdefault(kind, []).append(branch)
        self.kinds = frozenset(self._by_kind)  # the JSON types that a value may have; an integer is a number

    def branches_of(self, kind: str) -> list[Branch]:
        """Returns the branches that allow a value of this JSON type."""
        return self._by_kind.get(kind, [])

    @cached_property
    def is_set(self) -> bool:
        return any(map(has_unique_items, self.branches_of("array")))

    @cached_property
    def keys(self) -> frozenset[str]:
        """Returns the keys that any branch lists."""
        parts = {id(part): part for branch in self.branches_of("object") for part in branch}
        return frozenset(key for part in parts.values() for key in mapping(part, "properties"))

    @cached_property
    def prefix_length(self) -> int:
        """Returns how many of an array's first items have schemas of their own."""
        return max((len(_prefix(part)) for branch in self.branches_of("array") for part in branch), default=0)

    def member(self, key: str | None) -> "SchemaLocation":
        """Returns the location of an object's member. None stands for all keys that are not listed."""
        key = key if key in self.keys else None
        if key not in self._children:
            starts = (_member_schemas(branch, key) for branch in self.branches_of("object"))
            self._children[key] = self._finder.location(starts)
        return self._children[key]

    def item(self, index: int) -> "SchemaLocation":
        index = min(index, self.prefix_length)
        if index not in self._children:
            starts = ([_item_schema(part, index) for part in branch] for branch in self.branches_of("array"))
            self._children[index] = self._finder.location(starts)
        return self._children[index]


class _Finder:
    """Makes the locations of one schema within one budget of steps. Locations with the same branches are one object."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps_left = _MAX_STEPS
        self._locations: dict[frozenset[frozenset[int]] | None, SchemaLocation] = {}
        self._kinds: dict[int, frozenset[str]] = {}

    def location(self, starts: Iterable[Sequence[Any]]) -> SchemaLocation:
        """Returns the location whose values fit all the schemas of one of `starts`."""
        branches = self._expand(starts)
        key = None if branches is None else frozenset(branches)
        if key not in self._locations:
            self._locations[key] = SchemaLocation(self, None if branches is None else list(branches.values()))
        return self._locations[key]

    def kinds(self, part: Schema) -> frozenset[str]:
        if id(part) not in self._kinds:
            types = part.get("type", list(_ALL_KINDS))
            names = {str(name).replace("integer", "number") for name in (types if isinstance(types, list) else [types])}
            self._kinds[id(part)] = (frozenset(map(kind_of, listed_values(part))) or _ALL_KINDS) & names
        return self._kinds[id(part)]

    def _expand(self, starts: Iterable[Sequence[Any]]) -> dict[frozenset[int], Branch] | None:
        """Follows references, `allOf` and unions. Returns None where that cannot be done."""
        branches: dict[frozenset[int], Branch] = {}
        for start in starts:
            waiting: list[tuple[Branch, tuple[Any, ...]]] = [((), tuple(start))]
            while waiting:
                branch, rest = waiting.pop()
                self._steps_left -= 1 + len(branch) // 4
                if self._steps_left < len(waiting) or len(branch) + len(rest) > _MAX_PARTS:
                    self._steps_left = 0
                    return None
                if not rest:
                    branches[frozenset(map(id, branch))] = branch
                    continue
                part, rest = rest[0], rest[1:]
                if isinstance(part, tuple):  # the alternatives of a union
                    waiting += [(branch, (alternative, *rest)) for alternative in part]
                elif isinstance(part, dict) and part and not any(part is other for other in branch):
                    further = _further_parts(part, self._root)
                    if further is None:
                        return None
                    waiting.append(((*branch, part), (*further, *rest)))
                elif part is not False:
                    waiting.append((branch, rest))
        return branches


def has_unique_items(branch: Branch) -> bool:
    return any(part.get("uniqueItems") is True for part in branch)


def mapping(part: Schema, keyword: str) -> dict[str, Any]:
    """Returns the keyword's object, or an empty one if the schema has none."""
    value = part.get(keyword)
    return value if isinstance(value, dict) else {}


def kind_of(value: Any) -> str:
    """Returns the JSON type of a value."""
    return _KINDS.get(type(value), "number")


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
