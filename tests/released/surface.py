"""What a program can be written against, read off the installed code without a server."""

import dataclasses
import inspect
import types
import typing

import click
from google.protobuf import descriptor_pb2, json_format
from google.rpc import status_pb2

import loradock.client
import loradock.errors
from loradock.rpc import to_status
from loradock.v1 import adapter_store_pb2, executor_pb2
from loradock_cli.main import cli
from loradock_gateway.app import make_app
from loradock_gateway.settings import GatewaySettings

PROTO_FILES = (adapter_store_pb2.DESCRIPTOR, executor_pb2.DESCRIPTOR)

_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__next__", "__anext__")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def protos():
    facts = {}
    for descriptor in PROTO_FILES:
        file = descriptor_pb2.FileDescriptorProto.FromString(descriptor.serialized_pb)
        for service in file.service:
            for method in service.method:
                request = _flow(method.input_type, method.client_streaming)
                response = _flow(method.output_type, method.server_streaming)
                facts[f"/{file.package}.{service.name}/{method.name}"] = f"{request} -> {response}"
        facts |= _enums(file.package, file.enum_type)
        for message in file.message_type:
            facts |= _message(file.package, message)
    return facts


def _flow(message, streaming):
    name = message.removeprefix(".")
    return f"stream {name}" if streaming else name


def _enums(scope, enums):
    return {f"{scope}.{enum.name}.{value.name}": value.number for enum in enums for value in enum.value}


def _message(scope, message):
    name = f"{scope}.{message.name}"
    facts = {name: "message"}
    for field in message.field:
        scalar = field.Type.Name(field.type).removeprefix("TYPE_").lower()
        declared = f"{field.type_name.removeprefix('.') or scalar} = {field.number}"
        if field.label == field.LABEL_REPEATED:
            declared = f"repeated {declared}"
        elif field.proto3_optional:
            declared = f"optional {declared}"
        elif field.HasField("oneof_index"):
            declared = f"{declared} in {message.oneof_decl[field.oneof_index].name}"
        facts[f"{name}.{field.name}"] = declared
    facts |= _enums(name, message.enum_type)
    for nested in message.nested_type:
        facts |= _message(name, nested)
    return facts


def client():
    facts = {}
    for name in loradock.client.__all__:
        member = getattr(loradock.client, name)
        if typing.get_origin(member):
            facts[name] = _type(member)
        else:
            facts |= _class(name, member)
    return facts


def _class(name, cls):
    facts = {name: "dataclass" if dataclasses.is_dataclass(cls) else "class"}
    if inspect.isfunction(cls.__init__) and not name.endswith("Stream"):  # only clients make streams
        facts |= _parameters(name, cls.__init__)
    for attribute, member in inspect.getmembers(cls):
        if attribute.startswith("_") and attribute not in _PROTOCOLS:
            continue
        key = f"{name}.{attribute}"
        if isinstance(member, property):
            facts[key] = f"property -> {_result(member.fget)}"
        elif callable(member):
            is_async = inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member)
            facts[key] = f"{'async def' if is_async else 'def'} -> {_result(member)}"
            facts |= _parameters(key, member)
    return facts


def _result(function):
    result = inspect.signature(function).return_annotation
    if _type(result).startswith("Call["):  # release 0.1.0 shows the description of the call, not its result
        [result] = typing.get_args(result)
    return _type(result)


def _parameters(name, function):
    """A new parameter changes no fact as long as it has a default and moves no other."""
    parameters = inspect.signature(function).parameters.values()
    named = [one for one in parameters if one.name != "self" and one.kind not in _VARIADIC]
    if not named and any(one.kind in _VARIADIC for one in parameters):
        return {}
    facts = {f"{name}() requires": [one.name for one in named if one.default is one.empty]}
    for position, parameter in enumerate(named):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {position}"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        facts[f"{name}({parameter.name})"] = f"{place}: {_type(parameter.annotation)}{default}"
    return facts


def _type(annotation):
    """The same in every version of Python, and wherever a class is defined."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(sorted(map(_type, arguments)))
    if origin:
        return f"{origin.__name__}{_type(list(arguments))}"
    if isinstance(annotation, list):
        return f"[{', '.join(map(_type, annotation))}]"
    if isinstance(annotation, typing.ForwardRef):
        return annotation.__forward_arg__
    if annotation is types.NoneType:
        return "None"
    return getattr(annotation, "__name__", str(annotation))


def errors():
    """Each class, and what it becomes on the wire."""
    root = loradock.errors.LoradockError
    facts = _parameters("LoradockError", root.__init__) | _class("Problem", loradock.errors.Problem)
    for cls in (root, *root.__subclasses__()):
        facts[cls.__name__] = _on_the_wire(cls("Why."))
    reasons = ["SHAPE", "SHAPE", "DORA"]
    problems = [loradock.errors.Problem(f"layers.{n}", reason, "Why.") for n, reason in enumerate(reasons)]
    facts["with problems"] = _on_the_wire(loradock.errors.InvalidArgument("100% naïve", "REFUSED", problems))
    return facts


def _on_the_wire(error):
    status = to_status(error)
    facts = {"code": status.code.name, "message": status.details}
    for key, value in status.trailing_metadata:
        facts[key] = json_format.MessageToDict(status_pb2.Status.FromString(value))
    return facts


def commands(command=cli, name="loradock"):
    context = click.Context(command)
    facts = {f"{name} requires": [one.opts[0] for one in command.params if one.required]}
    arguments = [one for one in command.params if isinstance(one, click.Argument)]
    for parameter in command.params:
        if parameter in arguments:
            keys = [f"{name} argument {arguments.index(parameter)}"]
        else:
            keys = [f"{name} {flag}" for flag in parameter.opts + parameter.secondary_opts]
        facts |= dict.fromkeys(keys, _flag(parameter))
        for choice in getattr(parameter.type, "choices", ()):
            facts[f"{keys[0]} {choice}"] = "choice"
    if isinstance(command, click.Group):
        for subcommand in command.list_commands(context):
            facts |= commands(command.get_command(context, subcommand), f"{name} {subcommand}")
    return facts


def _flag(parameter):
    about = parameter.to_info_dict()
    words = [about["type"]["name"]]
    for bound in ("min", "max"):
        if about["type"].get(bound) is not None:
            words.append(f"{bound} {about['type'][bound]}")
    if about["multiple"] or about["nargs"] != 1:
        words.append("repeatable")
    is_off = about.get("is_flag") and not about["secondary_opts"] and not about["default"]
    if about["default"] not in (None, ()) and not is_off:  # click's versions spell "nothing" in several ways
        words.append(f"default {about['default']}")
    if about["envvar"]:
        words.append(f"${about['envvar']}")
    return ", ".join(words)


def gateway():
    paths = make_app(None, GatewaySettings()).openapi()["paths"]
    return {f"{method.upper()} {path}": "route" for path, methods in paths.items() for method in methods}
