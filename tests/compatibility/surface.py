"""The public surface, a fact a line. `python -m tests.compatibility.surface` prints it."""

import inspect
from importlib import import_module

import typer

from tensorkeep.api.base import Calls
from tensorkeep.cli.main import app

INTEGRATIONS = "accelerate", "dcp", "ignite", "lightning", "transformers"
MODULES = ["", *(f".integrations.{name}" for name in INTEGRATIONS)]


def _parameters(name, function):
    yield name
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(found):
        position = f"{place}: " if each.kind is not each.KEYWORD_ONLY else ""
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{name}({position}{each.name}{default})"


def _members(name, value, inherited):
    if inspect.isfunction(value):
        yield from _parameters(name, value)
        return
    yield name
    fields = getattr(value, "__dataclass_fields__", None) or getattr(value, "_fields", ())
    yield from (f"{name}.{field}" for field in fields)
    owners = [c for c in reversed(value.__mro__) if inherited or c is value or issubclass(c, Calls)]
    for member, item in {k: v for owner in owners for k, v in vars(owner).items()}.items():
        made_by_users = member == "__init__" and not fields and value.__name__ != "Run"
        if inspect.isfunction(item) and (made_by_users or not member.startswith("_")):
            yield from _parameters(f"{name}.{member}", item)
        elif isinstance(item, property):
            yield from [] if member.startswith("_") else [f"{name}.{member}"]


def _commands(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {option}" for option in parameter.opts if option.startswith("-"))
    for word, child in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", child)


def surface(*, inherited=False):
    for suffix in MODULES:
        module = import_module(f"tensorkeep{suffix}")
        for name in module.__all__:
            yield from _members(f"tk{suffix}.{name}", getattr(module, name), inherited)
    yield from _commands("tensorkeep", typer.main.get_command(app))


if __name__ == "__main__":
    print("\n".join(sorted(set(surface()))))
