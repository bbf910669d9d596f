"""Refuses a call that asks a version for what it cannot do, such as text from a classifier."""

from gpu_executor.front.text.handling import TextHandling
from loradock.errors import InvalidArgument
from loradock.formats.task_head import TASK_NOUNS, Task

_USES = {
    "generate": "It can generate, or choose among given labels.",
    "classify": "Call classify with it.",
    "classify_tokens": "Call classify with it.",
    "embed": "Call embed with it.",
}


def check_task(handling: TextHandling, *tasks: Task) -> None:
    """Raises InvalidArgument unless the version has one of these tasks."""
    head = handling.profile.task_head
    task = head.task if head else "generate"
    if task not in tasks:
        subject = "The base model" if handling.base is None else "This adapter"
        needed = " or ".join(TASK_NOUNS[one] for one in tasks)
        raise InvalidArgument(
            f"{subject} is {TASK_NOUNS[task]}, and this call needs {needed}. {_USES[task]}", "WRONG_TASK"
        )
