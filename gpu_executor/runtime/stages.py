"""The stages of an engine's start, in the words that the log uses."""

from enum import StrEnum


class Stage(StrEnum):
    LOADING = "loading the weights"
    COMPILING = "compiling the kernels"
    MEASURING = "measuring the memory of the graphs"
    CAPTURING = "capturing the graphs"
    CHECKING = "running the self-check"
    WAITING = "finishing the start"

    @property
    def runs_kernels(self) -> bool:
        """Whether a crash in this stage may be a kernel's fault."""
        return self not in (Stage.LOADING, Stage.WAITING)
