"""`kfd-tracer doctor`."""

import click


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(as_json: bool) -> None:
    """Say what can and cannot be seen here, and how to see more. It changes nothing."""
    import json
    import shutil

    import attrs

    from tracer.doctor.checks import examine
    from tracer.doctor.layout import lines
    from tracer.version import VERSION

    examination = examine()
    if as_json:
        click.echo(json.dumps({"version": VERSION, **attrs.asdict(examination)}, indent=2))
    else:
        click.echo("\n".join(lines(examination, min(shutil.get_terminal_size().columns, 100))))
