"""What a notebook shows of the public names: `help()`, and the reprs of records."""

import inspect
import re
from dataclasses import dataclass, fields, is_dataclass, replace
from datetime import UTC, datetime
from importlib import import_module

import h5py
import numpy as np
import pytest

import tensorkeep as tk
from tests.compatibility.surface import MODULES

FRAMEWORKS = ("accelerate", "lightning", "pytorch_lightning", "torch", "transformers")
NOON = datetime(2026, 3, 1, 12, 0, 5, 123456, UTC)
CHECKPOINT = tk.Checkpoint("a1", "vision", "detector", 1200, {"val_loss": 0.43219876}, 4096, NOON)


def test_a_checkpoint_shows_its_name_and_only_the_flags_that_are_set():
    shown = (
        "Checkpoint(vision/detector@1200, metrics={'val_loss': 0.4322}, size=4096, "
        "created=2026-03-01T12:00:05Z"
    )
    assert str(CHECKPOINT) == "vision/detector@1200"
    assert repr(CHECKPOINT) == shown + ")"
    assert repr(replace(CHECKPOINT, pinned=True)) == shown + ", pinned=True)"


DECISION = tk.Decision(CHECKPOINT, ("latest",))
CHANGE = tk.TensorChange("fc.bias", "changed", (10,), (10,), 2.0, 0.125, 1.0)
REPRS = [
    (DECISION, "Decision(checkpoint=vision/detector@1200, reasons=('latest',))"),
    (
        tk.Plan([DECISION], [DECISION] * 1000, bytes_freed=5),
        "Plan(kept=<1 Decision>, removed=<1,000 Decisions>, slimmed=[], bytes_freed=5, "
        "warnings=[], attachments=[])",
    ),
    (
        tk.Diff(CHECKPOINT, replace(CHECKPOINT, step=7), [CHANGE] * 300, {"lr": (0.1, 0.2)}),
        "Diff(a=vision/detector@1200, b=vision/detector@7, tensors=<300 TensorChanges>, "
        "config={'lr'})",
    ),
    (
        CHANGE,
        "TensorChange(name='fc.bias', change='changed', before=(10,), after=(10,), relative=0.125)",
    ),
    (
        tk.Series(np.arange(5000) + 10**7, np.full(5000, 1 / 3), np.zeros(5000)),
        "Series(steps=[10000000, 10000001, 10000002, 10000003, … 4,996 more], "
        "values=[0.33333, 0.33333, 0.33333, 0.33333, … 4,996 more])",
    ),
    (
        tk.Attempt(NOON, {"password": 1234} | {f"option_{n}": "x" for n in range(99)}, {}, None),
        "Attempt(started=2026-03-01T12:00:05Z, restored_step=None, "
        "config={'password', 'option_0', 'option_1', … 97 more})",
    ),
    (
        tk.Damage(CHECKPOINT, [], "x" * 500),
        f"Damage(checkpoint=vision/detector@1200, tensors=[], cause='{'x' * 79}…')",
    ),
    (tk.Keep(last=3, best="val_loss:min"), "Keep(last=3, best='val_loss:min')"),
    (tk.Point(1, 0.123456789), "Point(step=1, value=0.123456789)"),
]


@pytest.mark.parametrize(("value", "text"), REPRS, ids=[type(each).__name__ for each, _ in REPRS])
def test_a_record_is_one_short_line(value, text):
    assert repr(value) == text


def test_a_sample_names_its_fields_and_attributes_without_their_arrays(tmp_path):
    with h5py.File(tmp_path / "s.h5", "w") as file:
        file["case_0/image"] = np.zeros((64, 64), "float32")
        file["case_0"].attrs["affine"] = np.eye(30)
    with tk.Inspector(tmp_path / "s.h5") as file:
        sample = file.sample(0)
    named = "fields={'image'}, attributes={'affine'}, related={}"
    assert repr(sample) == f"Sample(name='case_0', {named})"
    assert repr(sample.fields["image"][0]) == (
        "Node(path='/case_0/image', kind='dataset', shape=(64, 64), dtype='float32')"
    )


def test_every_record_cuts_long_values():
    kinds = [getattr(tk, name) for name in tk.__all__ if name not in ("Keep", "Signature")]
    for kind in filter(is_dataclass, kinds):
        value = kind(**{each.name: [1] * 1000 for each in fields(kind) if each.init})
        assert "… 986 more" in repr(value), kind


def described(doc):
    """The names that have an entry under `Args:` or `Attributes:`."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)+)", inspect.cleandoc(doc), re.M)
    return set(re.findall(r"^    \*{0,2}(\w+): \S", "".join(sections), re.M))


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]


def own_members(kind):
    """Public methods and properties, except those that a framework's base class asks for."""
    ours = [each for each in kind.__mro__ if each.__module__.startswith(("tensorkeep", __name__))]
    frameworks = [each for each in kind.__mro__ if each.__module__.startswith(FRAMEWORKS)]
    for name in {name for each in ours for name in vars(each) if not name.startswith("_")}:
        member = getattr(kind, name)
        is_hook = any(hasattr(each, name) for each in frameworks)
        if not is_hook and (inspect.isroutine(member) or isinstance(member, property)):
            yield name, member


def gaps(name, value):
    """What `help(value)` leaves unanswered."""
    doc = value.__doc__ or ""
    # Dataclasses and named tuples make up a docstring from their signature.
    if not doc.strip() or doc.startswith(f"{name}("):
        yield f"{name} has no docstring"
    names = []
    if inspect.isclass(value):
        if is_dataclass(value):
            names = [each.name for each in fields(value)]
        elif issubclass(value, tuple):
            names = value._fields
        elif inspect.isfunction(value.__init__) and value is not tk.Run:  # `start_run` makes it.
            names = parameters(value.__init__)
        for member, item in own_members(value):
            yield from gaps(f"{name}.{member}", item)
    elif not isinstance(value, property):
        names = parameters(value)
        returns = inspect.signature(value).return_annotation not in (None, "None")
        if returns and not re.search(r"^ *Returns:\n +\S", doc, re.M):
            yield f"{name} does not say what it returns"
    yield from (f"{name} does not describe {each}" for each in names if each not in described(doc))


@pytest.mark.parametrize("suffix", MODULES, ids=lambda suffix: f"tk{suffix}")
def test_every_public_name_answers_help(suffix):
    module = import_module(f"tensorkeep{suffix}")
    assert module.__all__
    assert [gap for name in module.__all__ for gap in gaps(name, getattr(module, name))] == []


def test_each_kind_of_gap_in_help_is_found():
    @dataclass
    class Box:
        width: int
        """`help()` does not show this."""

        @property
        def area(self) -> int: ...

        def scaled(self, factor: int, exact: bool) -> "Box":
            """Scale it, which `exact` affects.

            Args:
                factor: By how much.
            """

    assert sorted(gaps("Box", Box)) == [
        "Box does not describe width",
        "Box has no docstring",
        "Box.area has no docstring",
        "Box.scaled does not describe exact",
        "Box.scaled does not say what it returns",
    ]
