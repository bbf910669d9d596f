"""Reads the tools of a Responses request. A model knows only functions, so namespaces are flattened."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator

from loradock_gateway.messages import BuiltInTool, omitted_tools, only_type
from loradock_gateway.parsing import Items, Json, JsonObject, Shape, alternative

# The starts of the types that OpenAI defines. Its models know these tools from training, and it runs most of them.
_BUILT_IN = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "computer", "mcp", "tool_search"),
    *("local_shell", "shell", "apply_patch"),
)
_SEPARATOR = "__"


class _Function(Shape):
    LABELS: ClassVar = {"defer_loading"}  # there is no search for tools, so the model is shown all of them
    NEUTRAL: ClassVar = {"async": [False], "allowed_callers": [["direct"]]}

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def function(self) -> Json:
        return {name: value for name, value in self if name != "type" and value is not None}


class _Namespace(Shape):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[_Function]

    def functions(self) -> Iterator[Json]:
        """Yields its functions under their flat names. The first one also carries the namespace's description."""
        for index, tool in enumerate(self.tools):
            function = tool.function() | {"name": flat_name(self.name, tool.name)}
            if index == 0 and self.description:
                about = f"About the {self.name} tools: {self.description}"
                function["description"] = f"{tool.description}\n\n{about}" if tool.description else about
            yield function


def _tool_type(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else None
    if isinstance(kind, str) and kind.startswith(_BUILT_IN):
        return "[built-in]"
    return "[namespace]" if kind == "namespace" else "[function]"


Tool = Annotated[
    Annotated[_Function, alternative("function")]
    | Annotated[_Namespace, alternative("namespace")]
    | Annotated[BuiltInTool, BeforeValidator(only_type), alternative("built-in")],
    Discriminator(_tool_type),
]


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix(_SEPARATOR)}{_SEPARATOR}{name}" if namespace else name


def functions_of(tools: list[Tool]) -> list[Json]:
    functions: list[Json] = []
    for tool in tools:
        if isinstance(tool, _Function):
            functions.append(tool.function())
        elif isinstance(tool, _Namespace):
            functions += tool.functions()
    return functions


def namespaced_names(tools: list[Tool]) -> dict[str, Json]:
    """Returns the `namespace` and the `name` that each flat name stands for."""
    return {
        flat_name(tool.name, function.name): {"namespace": tool.name, "name": function.name}
        for tool in tools
        if isinstance(tool, _Namespace)
        for function in tool.tools
    }


def tool_fields(tools: list[Tool]) -> Json:
    """Returns the reply's fields that say which tools the model was shown, and which were left out."""
    shown = [tool.model_dump(exclude_none=True) for tool in tools if not isinstance(tool, BuiltInTool)]
    return {"tools": shown, **omitted_tools(tools)}
