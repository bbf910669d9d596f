"""What a folder holds that changes answers and is not applied, and the names by which `--ignore` accepts that.

A name is FILE, for all that is unapplied in that file, or FILE:KEY for one of its settings.
"""

import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from loradock.names import quote

_SHOWN = 8


@dataclass(frozen=True)
class Unapplied:
    file: str
    cause: str  # whole sentences, with the way out if there is another one than `--ignore`
    keys: tuple[str, ...] = ()  # empty where it concerns the whole file

    @property
    def names(self) -> list[str]:
        return [f"{self.file}:{key}" for key in self.keys] or [self.file]

    def named_in(self, ignore: Collection[str]) -> list[str]:
        """Returns those of `ignore` that accept some or all of it."""
        return [name for name in dict.fromkeys([self.file, *self.names]) if name in ignore]

    def left_by(self, ignore: Collection[str]) -> "Unapplied | None":
        """Returns the part that `ignore` does not accept, if any."""
        keys = tuple(key for key in self.keys if f"{self.file}:{key}" not in ignore)
        return None if self.file in ignore or (self.keys and not keys) else replace(self, keys=keys)

    @property
    def message(self) -> str:
        """What follows the file's name in a refusal or a warning."""
        if not self.keys:
            return self.cause
        return f"{listing(self.keys)} {'is' if len(self.keys) == 1 else 'are'} not applied. {self.cause}".strip()

    @property
    def flag(self) -> str:
        """The flag that accepts it, as it is typed in a shell."""
        name, *others = self.names
        shown = quote(self.file if others else name, 120)[1:-1]
        return f"--ignore {shlex.quote(shown)}"


def listing(names: Iterable[str]) -> str:
    ordered = sorted(names)
    shown = ", ".join(quote(name, 60) for name in ordered[:_SHOWN])
    return f"{shown} and {len(ordered) - _SHOWN} more" if len(ordered) > _SHOWN else shown
