"""Prompts under any chat template, without a sandbox, and random chats as agents send them."""

import itertools
import json
import re
from importlib.metadata import distribution

from gpu_executor.front.service.conversations import read_conversation
from gpu_executor.front.text.control_tokens import unmarked
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.rendering import render_chat
from gpu_executor.front.text.tokenizer import Tokenizer
from loradock.v1.executor_pb2 import Chat
from tests.support.tokenizers import byte_level

PUBLISHED = {
    path.stem: path
    for path in sorted(distribution("trl").locate_file("trl/chat_templates").glob("*.jinja"))
    if not path.stem.endswith("_training")
}
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
_TOKEN = re.compile(r"<\|[\w/\"]+\|?>|<\w+\|>|<\uff5c[^<>\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>")


def handling_of(source, more_tokens=()):
    """Its tokenizer has a special token for all that looks like one in the template."""
    backend = byte_level()
    backend.add_special_tokens(["</s>", *dict.fromkeys(_TOKEN.findall(source)), *more_tokens])
    return TextHandling(Tokenizer(backend), 1000, {"default": source}, NAMED)


def published(name, more_tokens=()):
    return handling_of(PUBLISHED[name].read_text(), more_tokens)


def conversation_of(messages, tools=(), variables=None, **fields):
    return read_conversation(
        Chat(messages=messages, tools=map(json.dumps, tools), template_kwargs=json.dumps(variables or {}), **fields)
    )


def rendered(text, *arguments, **fields):
    return render_chat(conversation_of(*arguments, **fields).marked(text), 1 << 24)


def prompt_of(text, *arguments, **fields):
    return unmarked(rendered(text, *arguments, **fields)["prompt"])


def ids_of(text, *arguments, **fields):
    return text.control_tokens.encode(rendered(text, *arguments, **fields)["prompt"], add_special_tokens=False)


def control_tokens_of(text, *arguments, **fields):
    ids = ids_of(text, *arguments, **fields)
    return [text.tokenizer.piece(id) for id in ids if id in text.control_tokens.ids]


class RandomChat:
    """Each of its `texts` is a word that occurs once in the chat, and in no template."""

    def __init__(self, random, with_tools):
        self.texts = []
        self._random = random
        self._numbers = itertools.count(100)
        self.tools = [self._tool() for _ in range(random.randint(1, 2))] if with_tools else []
        self.messages = []
        if random.random() < 0.5:  # as a chat window sends it
            roles = ["system"] * random.randint(0, 1) + ["user", "assistant"] * random.randint(0, 2) + ["user"]
            roles += ["calls"] * random.randint(0, 2) * with_tools
        else:
            kinds = ["system", "developer", "user", "user", "assistant", "empty", "calls", "calls", "tool"]
            roles = random.choices(kinds, k=random.randint(1, 7))
        for role in roles:
            self._add(role)

    def _text(self):
        self.texts.append(f"zq{next(self._numbers)}qz")
        return self.texts[-1]

    def _sentence(self):
        return self._random.choice(["{}", " {}\n", 'Say "{}",\nplease.', "é {} <b>"]).format(self._text())

    def _add(self, role):
        random = self._random
        if role == "empty":
            self.messages.append({"role": random.choice(["assistant", "user"])})
        elif role == "calls":
            calls = [self._call() for _ in range(random.randint(1, 2))]
            content = self._sentence() if random.random() < 0.5 else ""
            reasoning = random.choice(["", "Hm."])
            self.messages.append({"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": calls})
            for call in random.sample(calls, len(calls) - (random.random() < 0.2)):
                self.messages.append({"role": "tool", "content": self._sentence(), "tool_call_id": call["id"]})
        else:
            self.messages.append({"role": role, "content": self._sentence()})

    def _call(self):
        if self._random.random() < 0.2:
            arguments = self._random.choice(['{"a": "%s', '["%s"]', '{"a": 9e9999, "b": "%s"}']) % self._text()
        else:
            arguments = json.dumps({self._text(): self._random.choice([lambda: [self._text(), 1], self._sentence])()})
        return {
            "id": self._random.choice(["call_%d", "call00%d"]) % next(self._numbers),
            "name": "act",
            "arguments": arguments,
        }

    def _tool(self):
        definitions = {}
        parameters = self._object(self._random.randint(0, 2), definitions)
        parameters |= {"$defs": definitions} if definitions else {}
        function = {"name": self._text(), "description": self._text(), "parameters": parameters}
        return {"type": "function", "function": function}

    def _object(self, depth, definitions):
        fields = {self._text(): self._field(depth, definitions) for _ in range(self._random.randint(1, 2))}
        return {"type": "object", "properties": fields}

    def _field(self, depth, definitions):
        kind = self._random.choice(["string", "enum", *["object", "array", "optional", "union", "reference"] * depth])
        described = {"description": self._text()} if self._random.random() < 0.5 else {}
        if kind == "string":
            return {"type": "string", **described}
        if kind == "enum":
            return {"type": "string", "enum": [self._text()], **described}
        inner = self._object(depth - 1, definitions)
        if kind in ("reference", "optional"):
            name = f"Part{len(definitions)}"
            definitions[name] = inner
            inner = {"$ref": f"#/$defs/{name}"}
        if kind == "array":
            inner = {"type": "array", "items": inner}
        elif kind in ("optional", "union"):
            inner = {"anyOf": [inner, {"type": "null"} if kind == "optional" else {"const": self._text()}]}
        return inner | described
