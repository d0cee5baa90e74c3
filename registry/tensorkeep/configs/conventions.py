"""Config keys that have a meaning, such as `run_id`. Each applies only where it is present."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from tensorkeep.errors import InvalidInputError

_INTERPOLATION = {"image_cols": "bilinear", "label_cols": "nearest"}
_FOLDERS = ("out_dir", "log_dir")


@dataclass(frozen=True)
class Naming:
    """How a config names its run. `overwrite` is None when the config does not say."""

    run_id: str
    overwrite: bool | None


def complete_columns(config: dict[Any, Any]) -> None:
    """Make the data columns lists, and give each column its interpolation mode."""
    data, transforms = config.get("data"), config.get("transforms")
    if not isinstance(data, dict):
        return
    modes = []
    for key, mode in _INTERPOLATION.items():
        if isinstance(data.get(key), str | int | float):
            data[key] = [data[key]]
        if isinstance(data.get(key), list | tuple):
            modes += [mode] * len(data[key])
    if modes and isinstance(transforms, dict) and transforms.get("mode") is None:
        transforms["mode"] = tuple(modes)


def naming(config: dict[Any, Any]) -> Naming | None:
    """What `run_id` and `overwrite` ask for, or None if there is no `run_id`."""
    run_id, overwrite = config.get("run_id"), config.get("overwrite")
    if not _is_name(run_id):
        return None
    if overwrite not in (None, True, False):
        raise InvalidInputError(
            f"The config's `overwrite` is {overwrite!r}. Write true or false, without quotes."
        )
    return Naming(str(run_id), None if overwrite is None else bool(overwrite))


def placed(config: dict[Any, Any], name: str) -> dict[Any, Any]:
    """`config` with `name` as its `run_id` and its folders under it; unchanged with no `run_id`."""
    if not _is_name(config.get("run_id")):
        return dict(config)
    folders = {
        key: _under(name, config[key], former=str(config["run_id"]))
        for key in _FOLDERS
        if isinstance(config.get(key), str | PurePath)
    }
    return config | {"run_id": name} | folders


def _is_name(run_id: Any) -> bool:
    return run_id not in (None, "") and not isinstance(run_id, dict | list | tuple | set)


def _under(name: str, folder: str | PurePath, former: str) -> str | PurePath:
    """Move `folder` under the run's `name`, in place of the `former` name if it has that."""
    path = PurePath(folder)
    if path.is_absolute() or str(path).startswith(("~", "$", "..")) or "://" in str(folder):
        # No prefix can move such a place, so the run gets a folder of its own inside it.
        text = str(folder).rstrip("/").removesuffix(f"/{former}") + f"/{name}"
    else:
        text = str(name / (path.relative_to(former) if path.is_relative_to(former) else path))
    return type(folder)(text)
