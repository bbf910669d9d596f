"""Recognises the adapter of a classifier. Nothing else about it is worth mending, so it is refused for that alone."""

from collections.abc import Iterable

from adapter_store.reading.findings import Refusal, refused
from loradock.adapter_files import CONFIG_FILE

_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_HEADS = {"score", "classifier", "pre_classifier", "qa_outputs"}
_ONLY_TEXT = "loradock generates text and has no place for its head. Run it with transformers."


def check_task(task_type: object) -> None:
    if task_type in _TASKS:
        message = (
            f"{task_type} makes this a classifier or a reward model. {_ONLY_TEXT} If it was trained to generate text, "
            f"write CAUSAL_LM in {CONFIG_FILE}."
        )
        raise refused([Refusal("task_type", "CLASSIFIER", message).problem])


def check_heads(keys: Iterable[str]) -> None:
    for key in keys:
        if not _HEADS.isdisjoint(key.split(".")):
            message = f"this tensor makes it a classifier or a reward model. {_ONLY_TEXT}"
            raise refused([Refusal(key, "CLASSIFIER", message).problem])
