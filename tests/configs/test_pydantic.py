"""pydantic's models as configs."""

import enum
from datetime import UTC, datetime
from pathlib import Path

import pydantic
import pydantic.v1
import pytest

import tensorkeep as tk
from tensorkeep import configs

HIDDEN = "**********"


class Mode(enum.Enum):
    FAST = "fast"


@pytest.mark.parametrize("version", [pydantic, pydantic.v1])
def test_a_model_is_stored_as_its_fields_and_no_secret_is(registry, tmp_path, version):
    class Optimizer(version.BaseModel):
        lr: float = 0.1

    class Adam(Optimizer):
        betas: tuple[float, float] = (0.9, 0.99)

    @version.dataclasses.dataclass
    class Data:
        root: Path
        key: version.SecretBytes

    class Config(version.BaseModel, extra="allow"):
        optimizer: Optimizer
        stages: dict[str, list[Optimizer]]
        data: Data
        mode: Mode
        since: datetime
        logins: list[version.SecretStr]
        size: int = version.Field(alias="batchSize")
        unsaid: str = version.Field("hunter2", exclude=True)

    config = Config(
        optimizer=Adam(),
        stages={"warm": [{"lr": 0.5}]},
        data={"root": "/data", "key": b"hunter2"},
        mode="fast",
        since="2024-01-02T03:04:05Z",
        logins=["hunter2"],
        batchSize=8,
        seed=1,
    )
    with registry.start_run("r", config=config) as run:
        assert run.config.optimizer.lr == 0.1
        run.save({"step": 1}, step=1)
    expected = {
        "optimizer": {"lr": 0.1, "betas": (0.9, 0.99)},
        "stages": {"warm": [{"lr": 0.5}]},
        "data": {"root": Path("/data"), "key": HIDDEN},
        "mode": "fast",
        "since": datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC),
        "logins": [HIDDEN],
        "size": 8,
        "seed": 1,
    }
    assert registry.run("r").config == registry.config("r") == expected
    assert not any(b"hunter2" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


def test_serializers_and_computed_fields_cannot_spell_out_a_secret():
    class Login(pydantic.BaseModel):
        word: pydantic.SecretStr

        @pydantic.field_serializer("word")
        def reveal(self, word):
            return word.get_secret_value()

        @pydantic.computed_field
        def header(self) -> str:
            return f"Bearer {self.word.get_secret_value()}"

    assert configs.plain({"login": Login(word="hunter2")}) == {"login": {"word": HIDDEN}}


def test_a_root_model_is_its_root(registry):
    class Old(pydantic.v1.BaseModel):
        __root__: list[int]

    assert configs.plain(pydantic.RootModel[dict]({"a": Old(__root__=[1])})) == {"a": [1]}
    for wrong in (Old, Old(__root__=[1])):
        with pytest.raises(tk.InvalidInputError, match="or pydantic model, not"):
            registry.start_run("r", config=wrong)
