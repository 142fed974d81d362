"""`kfd-tracer completion`: the script with which a shell completes commands and options."""

import os

import click

SHELLS = ("bash", "zsh", "fish")


@click.command("completion")
@click.argument("shell", type=click.Choice(SHELLS), required=False)
def command(shell: str | None) -> None:
    """Print the script that completes commands in a shell, by default the one in $SHELL.

    Add its line to your shell's start-up file:

    \b
      ~/.bashrc                    eval "$(kfd-tracer completion bash)"
      ~/.zshrc, after compinit     eval "$(kfd-tracer completion zsh)"
      ~/.config/fish/config.fish   kfd-tracer completion fish | source
    """
    from click.shell_completion import get_completion_class

    shell = shell or os.path.basename(os.environ.get("SHELL", ""))
    completion = get_completion_class(shell) if shell in SHELLS else None
    if completion is None:
        raise click.UsageError(f"name the shell: one of {', '.join(SHELLS)}")
    root = click.get_current_context().find_root().command
    print(completion(root, {}, "kfd-tracer", "_KFD_TRACER_COMPLETE").source(), end="")
