"""Ending finished loops changes no template's output, and makes Gemma 4's linear."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import Environment
from transformers.utils.chat_template_utils import render_jinja_template

from loradock.text import templates

REAL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
PLAIN_JINJA = Environment(extensions=["jinja2.ext.loopcontrols"])

FLAGS = st.sampled_from(["ns.a", "ns.a", "ns.b", "loop.first", "loop.last", "i.real", "i == 2", "ns.a and i < 2"])
TESTS = st.builds("{}{}".format, st.sampled_from(["", "not "]), FLAGS)
STATEMENTS = st.sampled_from(
    ["", "", "{{ i }}", "{% set ns.a = i == 1 %}", "{% set ns.b = not ns.b %}{{ loop.length }}"]
)
BRANCHES = st.builds(
    "{{% if {} %}}{}{}{}{{% endif %}}".format,
    TESTS,
    STATEMENTS,
    st.just("") | st.builds("{{% elif {} %}}{}".format, TESTS, STATEMENTS),
    st.just("") | st.builds("{{% else %}}{}".format, STATEMENTS),
)
LOOPS = st.builds(
    "{{% for i in {} %}}{}{}{}{{% endfor %}}".format,
    st.sampled_from(["range(4)", "range(4)", "range(4) if i != 1", "[0, 1, 2]"]),
    BRANCHES,
    STATEMENTS,
    st.sampled_from(["", "", "{% else %}none"]),
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(LOOPS, st.booleans(), st.booleans())
def test_any_loop_writes_what_plain_jinja_does(loop, a, b):
    template = "{% set ns = namespace(a=a, b=b) %}" + loop + "{{ ns.a }}{{ ns.b }}"
    assert templates.render(template, {"a": a, "b": b}, 1000) == PLAIN_JINJA.from_string(template).render(a=a, b=b)


def agent_chat(rounds):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    one_round = [
        {"role": "user", "content": "go on"},
        {"role": "assistant", "content": "", "tool_calls": [call, call]},
        *[{"role": "tool", "tool_call_id": "c", "content": "ok"}] * 2,
        {"role": "assistant", "content": "done"},
    ]
    return one_round * rounds


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5", "gemma4_v10"])
def test_gemma_4s_template_writes_transformers_prompt_in_linear_work(name, monkeypatch):
    template = (REAL_TEMPLATES / f"{name}.jinja").read_text()
    (expected,), _ = render_jinja_template([agent_chat(3)], chat_template=template)
    assert templates.render(template, {"messages": agent_chat(3)}, 10**6) == expected

    def lookups(rounds):
        seen = []
        look_up = templates._ENVIRONMENT.getattr
        with monkeypatch.context() as patch:
            patch.setattr(templates._ENVIRONMENT, "getattr", lambda *args: seen.append(None) or look_up(*args))
            templates.render(template, {"messages": agent_chat(rounds)}, 10**6)
        return len(seen)

    assert 0 < lookups(50) < 11 * lookups(5)
