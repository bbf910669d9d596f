"""Judges how the soak's requests ended, and all that they received. A verdict that begins with BAD fails it."""

import json
import shutil
from collections import Counter
from pathlib import Path

import jsonschema
import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoTokenizer

from benchmarks.soak_plan import PINNED, SCHEMA, History, Name, Request
from loradock.client import Generation
from loradock.errors import DeadlineExceeded, NotFound, Unavailable
from testkit.models import Reference, make_adapter
from testkit.traffic import variant

LOGPROB_TOLERANCE = 1e-3
TIE = 1e-5  # two tokens this close in the reference may swap places by float32's rounding
OWN_TEMPLATE = "{% for message in messages %}<s>{{ message.content }}?</s>{% endfor %}<s>"
_FAMILIES = [{"r": 16}, {"r": 32}, {"r": 12}, {"r": 16, "target_modules": ["q_proj", "down_proj"]}]


class Contents:
    """Every upload has a content of its own, numbered in order: a variant of one of a few families.

    The last of those has a chat template of its own, and so a text profile.
    """

    def __init__(self, model: Path, folder: Path) -> None:
        self.model = model
        self._folder = folder
        self.families = [make_adapter(folder / f"f{n}", model, seed=n, **one) for n, one in enumerate(_FAMILIES)]
        (self.families[-1] / "chat_template.jinja").write_text(OWN_TEMPLATE)

    def write(self, number: int) -> Path:
        flips, family = divmod(number, len(self.families))
        return variant(self.families[family], self._folder / str(number), flips)


def ending(request: Request, history: History) -> str:
    error = request.error
    if error is None:
        return "cancelled" if request.how == "cancel" else "completed"
    if isinstance(error, DeadlineExceeded):
        return "cancelled by its deadline" if request.how == "deadline" else "BAD: never ended"
    if isinstance(error, NotFound) and history.was_deleted_during(request):
        return "NOT_FOUND while its adapter was deleted"
    if error.reason == "ADAPTER_CHANGED" and history.was_deleted_during(request):
        return "ADAPTER_CHANGED while its adapter was deleted and uploaded again"
    faults = history.faults_during(request)
    needs_no_store = request.name.adapter is None or request.name == PINNED
    exposed = ("all",) if needs_no_store else ("all", "cold")
    if isinstance(error, Unavailable) and any(fault.may_fail in exposed for fault in faults):
        return "UNAVAILABLE during an outage"
    return f"BAD: {error.code} during {[fault.name for fault in faults]}: {error.message}"


def verdicts(requests: list[Request], history: History, contents: Contents) -> Counter[str]:
    found: Counter[str] = Counter()
    by_content: dict[int | None, list[tuple[Request, Generation]]] = {}
    for request in (request for request in requests if request.parts):
        answer = Generation.join(request.parts)
        name, number = history.contents.get(answer.adapter_digest, (Name(request.name.tenant, None), None))
        by_content.setdefault(number, []).append((request, answer))
        if fault := _wrong_version(request, answer, name, number, history) or _wrong_form(request, answer, history):
            found[f"BAD: {fault}"] += 1

    tokenizer = AutoTokenizer.from_pretrained(contents.model)
    base = Reference(contents.model)
    references = [Reference(contents.model, family) for family in contents.families]
    for number, answers in by_content.items():
        reference = base
        if number is not None:
            reference = references[number % len(references)]
            folder = contents.write(number)
            set_peft_model_state_dict(reference.model, load_file(folder / "adapter_model.safetensors"))
            shutil.rmtree(folder)
        template = OWN_TEMPLATE if reference is references[-1] else None
        for request, answer in answers:
            prompt = request.prompt
            if isinstance(prompt, str):
                chat = [{"role": "user", "content": prompt}]
                prompt = tokenizer.apply_chat_template(
                    chat, chat_template=template, add_generation_prompt=True
                ).input_ids
            found[_compare(reference, prompt, answer, request.constrained)] += 1
    return found


def _wrong_version(
    request: Request, answer: Generation, name: Name, number: int | None, history: History
) -> str | None:
    if name != request.name:
        return "from another adapter, or another tenant's"
    if number is None:
        return None
    if request.ended < history.staged_until.get(number, 0):
        return "from a version that was only staged"
    if number >= request.oldest:
        return None
    if not answer.adapter_stale:
        return "from a replaced version, and not marked as stale"
    return None if any(fault.may_fail for fault in history.faults_during(request)) else "from a replaced version"


def _wrong_form(request: Request, answer: Generation, history: History) -> str | None:
    if ending(request, history) != "completed":
        return None
    if not request.constrained:
        return None if len(answer.token_ids) == request.max_tokens else "cut short"
    try:
        jsonschema.validate(json.loads(answer.text), SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return "outside its schema"
    return None


def _compare(reference: Reference, prompt: list[int] | tuple[int, ...], answer: Generation, constrained: bool) -> str:
    expected = reference.logprobs([*prompt, *answer.token_ids[:-1]])[len(prompt) - 1 :]
    chosen = expected.gather(1, torch.tensor(answer.token_ids)[:, None])[:, 0]
    gap = 0 if constrained else (expected.max(-1).values - chosen).max()
    if gap > TIE or not (torch.tensor(answer.logprobs) - chosen).abs().max() <= LOGPROB_TOLERANCE:
        return "BAD: unlike the reference"
    if constrained:
        return "under a schema, with the reference's log-probabilities"
    return "equal to the reference" if gap == 0 else f"equal but for a tie within {TIE:g}"
