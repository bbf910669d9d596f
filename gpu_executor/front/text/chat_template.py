"""Wraps a chat template as a program that can be run, with what its source says about the texts that it looks for."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import nodes

from gpu_executor.front.structure.formats import call_format, takes_tools_in_message
from gpu_executor.front.structure.tools import Tool
from gpu_executor.front.text.dialects import Message, in_dialect
from gpu_executor.front.text.image_marks import ImageMarks
from loradock.text import templates

_PROBE_LENGTH = 16 << 20  # a probe holds at most a request's tools
_SOUGHT_LENGTHS = range(3, 65)  # shorter literals are punctuation, and longer ones are written and not looked for
_WORD = re.compile(r"\w+")


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], fallback_format: str) -> None:
        self.source = source
        self.call_format = call_format(source, fallback_format)
        self._named_tokens = named_tokens
        tree = templates.syntax_tree(source)
        self.variables = {name.name for name in tree.find_all(nodes.Name)}
        self.reads_tools = "tools" in self.variables or takes_tools_in_message(source)
        self.literals = set(_strings(tree.find_all(nodes.Const)))
        written = [*self.literals, *(data.data for data in tree.find_all(nodes.TemplateData))]
        self._words = set(_WORD.findall(" ".join(written)))
        self._sought = {text.strip() for text in _strings(_operands(tree))}

    def render(
        self,
        messages: list[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        max_length: int,
        images: ImageMarks | None = None,
    ) -> str | None:
        """Returns None if the text would have over `max_length` characters. A template may raise anything."""
        messages, tools = in_dialect(self.source, messages, list(tools))
        given = {"documents": None, "add_generation_prompt": True, **self._named_tokens, **variables}
        messages, marks = images.as_parts(messages) if images else (messages, [])
        text = templates.render(self.source, given | {"messages": messages, "tools": tools or None}, max_length)
        return images.put_back(text, marks) if images and text else text

    def probe(self, messages: list[Message], tools: Sequence[Tool], variables: Mapping[str, Any]) -> str:
        """Renders a chat to see what the template does with it. The text is empty if the template refuses."""
        try:
            return self.render(messages, tools, variables, _PROBE_LENGTH) or ""
        except MemoryError:
            raise
        except Exception:
            return ""

    def could_write(self, text: str) -> bool:
        """Returns whether the template has all of a text's words, so that finding it in a prompt proves nothing."""
        return self._words.issuperset(_WORD.findall(text))

    @cached_property
    def sought(self) -> re.Pattern[str]:
        """Matches the markup that the template may look for in a text, such as `</think>`. It has one group."""
        markup = [text for text in self._sought if len(text) in _SOUGHT_LENGTHS and not text.isidentifier()]
        markup = [text for text in markup if not text[0].isdigit()]  # it could match within a mark
        return re.compile(f"({'|'.join(map(re.escape, sorted(markup, key=len, reverse=True))) or '(?!)'})")


def _operands(tree: nodes.Template) -> Iterator[nodes.Node]:
    """Yields what the template compares, passes to a function or keeps in a variable."""
    for node in tree.find_all((nodes.Call, nodes.Filter, nodes.Compare, nodes.Assign)):
        match node:
            case nodes.Call() | nodes.Filter():
                yield from node.args
            case nodes.Compare():
                yield from (node.expr, *(operand.expr for operand in node.ops))
            case nodes.Assign():
                yield node.node


def _strings(found: Iterable[nodes.Node]) -> Iterator[str]:
    return (node.value for node in found if isinstance(node, nodes.Const) and isinstance(node.value, str))
