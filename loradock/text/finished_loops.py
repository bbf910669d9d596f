"""Ends a template's loops as soon as the rest of them can do nothing.

Templates are written for engines that lack `break`, so they search with a flag:

    {% for j in range(loop.index0 + 1, messages | length) %}{% if not next.found %}...{% endif %}{% endfor %}

Gemma 4's does that for every message, which makes its time quadratic. A pass that finds the flag set does nothing, so
the flag stays set and all later passes do nothing either. A `break` in that place changes no output.
"""

from jinja2 import nodes


def break_finished_loops(template: nodes.Template) -> nodes.Template:
    """Changes the syntax tree in place, and returns it."""
    for loop in list(template.find_all(nodes.For)):
        if guard := _flag_guard(loop):
            if not guard.body:
                guard.body = [nodes.Break(lineno=guard.lineno)]
            elif not (guard.elif_ or guard.else_):
                guard.else_ = [nodes.Break(lineno=guard.lineno)]
    return template


def _flag_guard(loop: nodes.For) -> nodes.If | None:
    """Returns the `if` that is a loop's whole body, provided that it tests only a flag from outside the loop."""
    # Going through a range has no effect of its own. A filter may raise, and `break` changes when `else` runs.
    is_range = isinstance(loop.iter, nodes.Call) and loop.iter.node == nodes.Name("range", "load")
    if not is_range or loop.test or loop.else_ or loop.recursive or not isinstance(loop.target, nodes.Name):
        return None
    match loop.body:
        case [nodes.If(test=nodes.Not(node=flag) | flag) as guard]:
            match flag:
                case nodes.Getattr(node=nodes.Name(name=name)) if name not in ("loop", loop.target.name):
                    return guard
    return None
