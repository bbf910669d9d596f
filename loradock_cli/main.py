"""The `loradock` command: finds the subcommand, and turns every failure into a reason and an exit code."""

import io
import os
import sys
from importlib import import_module

import click

from loradock import __version__
from loradock.errors import LoradockError
from loradock_cli.terminal import clean

# Each command's module, which is imported only when the command is used.
_COMMANDS = {
    "Use a server": {name: name for name in ("generate", "classify", "embed", "compare", "status", "bench")},
    "Manage adapters": {
        "upload": "upload",
        "validate": "upload",
        **dict.fromkeys(["list", "show", "label", "export", "delete", "prune", "pin", "unpin", "gc"], "adapters"),
        "usage": "usage",
    },
    "Release a version": dict.fromkeys(["promote", "rollback", "alias", "canary"], "releases"),
    "Run a server": {
        "demo": "demo",
        **dict.fromkeys(["serve", "store", "executor", "gateway"], "servers"),
        "rank": "rank",
        "check": "check",
        "tune": "tune",
        "keys": "keys",
    },
    "Set up the shell": {"completion": "completion"},
}
_MODULES = {name: module for section in _COMMANDS.values() for name, module in section.items()}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        members = vars(import_module(f"loradock_cli.{_MODULES[cmd_name]}")).values()
        return next(member for member in members if isinstance(member, click.Command) and member.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _COMMANDS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            with formatter.section(title):
                formatter.write_dl([(f"{command.name:10}", command.get_short_help_str(100)) for command in commands])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """One base model, serving thousands of LoRA adapters. Try `loradock demo`."""


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its C core would print failures that we report anyway
    if not (sys.stderr and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would land between a server's log lines
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Runs a command, and returns 0 on success, 1 on failure, 2 for wrong usage and 130 after Ctrl-C."""
    try:
        return cli.main(arguments, "loradock", standalone_mode=False) or 0  # a closed pipe exits quietly in there
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return 130
    except (LoradockError, OSError) as error:
        reason = str(error)
    except Exception as error:
        if os.environ.get("LORADOCK_TRACEBACK"):
            raise
        reason = f"{type(error).__name__}: {error}. This is a bug in loradock; LORADOCK_TRACEBACK=1 shows where."
    click.echo(f"Error: {clean(reason)}", err=True)
    return 1
