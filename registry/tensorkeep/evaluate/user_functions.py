"""Find and call the user's own functions, named as `pkg.mod:function`."""

import importlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from munch import Munch

from tensorkeep.errors import InvalidInputError, TensorkeepError

_LIBRARIES = (Path(torch.__file__).parent.parent, Path(inspect.__file__).parent)
_OURS = Path(__file__).parent.parent
_CONFIG_PARAMETER = re.compile(r"(?:\w+_)?(?:config|cfg|conf|hparams)")


@contextmanager
def user_code(what: str) -> Iterator[None]:
    """Report an exception in the user's code as one line that says where it was raised."""
    try:
        yield
    except TensorkeepError:
        raise
    except (Exception, SystemExit) as error:  # A training script may parse arguments on import.
        theirs = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not any(map(Path(frame.filename).is_relative_to, (_OURS, *_LIBRARIES)))
            and not frame.filename.startswith("<")
        ]
        where = f" at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
        raise InvalidInputError(f"{what} raised {type(error).__name__}{where}: {error}") from error


def find_function(spec: str) -> Callable[..., Any]:
    """Import `pkg.mod:function` or `pkg/mod.py:function`, looking in the current folder first."""
    module_name, _, name = spec.rpartition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not name or "" in module_name.split("."):
        raise InvalidInputError(
            f"{spec!r} does not name a function. Write pkg.mod:function, for a module that can be"
            " imported from the current folder."
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    with user_code(f"Importing {module_name}"):
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise InvalidInputError(
                f"No module {module_name} in {Path.cwd()} or among the installed packages."
                " Run the command from the folder that holds it."
            ) from None
    function: Any = module
    for part in name.split("."):
        function = getattr(function, part, None)
    if not callable(function):
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise InvalidInputError(
            f"{module_name} has no function {name!r}. It defines: {', '.join(own) or 'none'}."
        )
    found: Callable[..., Any] = function
    return found


def build_model(build: Callable[..., Any], config: Munch) -> torch.nn.Module:
    """Call `build(config)`, or `build()` if it takes no config, and check the result."""
    name = f"{getattr(build, '__name__', 'build')}()"
    try:
        with user_code(name):
            model = _with_config(build, config)()
    except InvalidInputError as error:
        if not isinstance(error.__cause__, AttributeError | KeyError):
            raise
        keys = ", ".join(map(str, config))
        held = f"has the keys {keys}" if keys else "is empty"
        raise InvalidInputError(f"{error}. The checkpoint's config {held}.") from error
    if not isinstance(model, torch.nn.Module):
        raise InvalidInputError(
            f"{name} returned a {type(model).__name__}. Return the model, a torch.nn.Module."
        )
    return model


def _with_config(build: Callable[..., Any], config: Munch) -> Callable[[], Any]:
    """Bind the config to `build` if its first parameter looks as if it is meant for one."""
    first = next(iter(inspect.signature(build).parameters.values()), None)
    if first is None or first.kind in (first.VAR_POSITIONAL, first.VAR_KEYWORD):
        return build
    named = _CONFIG_PARAMETER.fullmatch(first.name)
    if first.kind is first.KEYWORD_ONLY:
        return partial(build, **{first.name: config}) if named else build
    # `build(num_classes=10)` has an argument, but a config is not what it wants.
    wanted = named or first.default is first.empty or first.default is None
    return partial(build, config) if wanted else build
