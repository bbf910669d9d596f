"""`loradock completion`."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands and flags.

    Put `eval "$(loradock completion bash)"` in ~/.bashrc, or the same for zsh in ~/.zshrc. For fish, save the script
    as ~/.config/fish/completions/loradock.fish.
    """
    script = get_completion_class(shell)
    assert script
    click.echo(script(context.find_root().command, {}, "loradock", "_LORADOCK_COMPLETE").source())
