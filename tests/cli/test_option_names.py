import typer

from tensorkeep.cli.main import app


def parameters(command):
    yield from command.params
    for child in getattr(command, "commands", {}).values():
        yield from parameters(child)


def test_no_option_is_spelled_like_its_metavar():
    """Typer 0.27 would call it --FILE. `--url` is safe, since it names itself."""
    options = [p for p in parameters(typer.main.get_command(app)) if p.param_type_name == "option"]
    assert {each.name for each in options if (each.metavar or "").lower() == each.name} == {"url"}
