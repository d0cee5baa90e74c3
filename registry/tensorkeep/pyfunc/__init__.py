"""The loader that the `MLmodel` of a promoted version names. Only MLflow imports it."""

from tensorkeep.pyfunc.model import ServedModel


def _load_pyfunc(path: str, model_config: dict[str, str]) -> ServedModel:
    """MLflow calls this with the downloaded folder, and the `config` of its `MLmodel`."""
    return ServedModel(path, model_config["model"], model_config["device"])
