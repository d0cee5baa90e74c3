"""Configs that a program wrote with `yaml.dump`, tags that people type, and OmegaConf's configs."""

import argparse
import collections
import dataclasses
import datetime
import enum
import fractions
import functools
import random
import re
import sys
import types
import uuid
from pathlib import Path, PureWindowsPath

import numpy as np
import pydantic
import pytest
import torch
import yaml
from munch import Munch
from omegaconf import OmegaConf

import tensorkeep as tk
from tensorkeep import configs


class Mode(enum.Enum):
    FAST = "fast"
    SIZE = (3, 4)

    def __reduce_ex__(self, protocol):
        return Mode, (self.value,)  # As Python does, except early in 3.11.


class Settings(dict):
    pass


class NamedDict(collections.OrderedDict):
    pass


class Seconds(float):
    def __init__(self, _):
        self.unit = "s"


class Layers(list):
    pass


class Mirrored(dict):
    """Keeps each item as an attribute too, as EasyDict does."""

    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class OwnAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@dataclasses.dataclass
class Optimizer:
    lr: float = 0.5
    state: str = "fresh"


@dataclasses.dataclass(slots=True)
class Slotted:
    lr: float = 0.5


class Model(pydantic.BaseModel):
    width: int = 8


Crop = collections.namedtuple("Crop", "height width")
_parent = OmegaConf.create({"a": {"x": [1, "???"]}, "b": {"y": "${a.x}"}})

DUMPED = [
    (collections.OrderedDict(b=1, a=collections.OrderedDict()), {"b": 1, "a": {}}),
    (collections.defaultdict(list, a=[1]), {"a": [1]}),
    (collections.defaultdict(int), {}),
    (collections.Counter("aab"), {"a": 2, "b": 1}),
    (collections.UserDict(a=1), {"a": 1}),
    (Settings(args=1, dictitems=2), {"args": 1, "dictitems": 2}),
    (Mirrored(a=Mirrored(b=1)), {"a": {"b": 1}}),
    ([OwnAttributes(a=1), OwnAttributes()], [{"a": 1}, {}]),
    (Munch(a=Munch(b=Path("c"))), {"a": {"b": "c"}}),
    (argparse.Namespace(state=Mode.FAST), {"state": "fast"}),
    (types.SimpleNamespace(a=1), {"a": 1}),
    ([Optimizer(), Slotted()], [{"lr": 0.5, "state": "fresh"}, {"lr": 0.5}]),
    (Model(), {"width": 8}),
    (_parent, {"a": {"x": [1, "???"]}, "b": {"y": "${a.x}"}}),
    ([_parent.a, _parent.b], [{"x": [1, "???"]}, {"y": "${a.x}"}]),
    ({Mode.FAST: Mode.SIZE}, {"fast": (3, 4)}),
    (Layers([1]), [1]),
    ([NamedDict(a=1), NamedDict()], [{"a": 1}, {}]),
    (Seconds(0.5), 0.5),
    ([Crop(2, 3), torch.Size([5])], [(2, 3), (5,)]),
    ([frozenset([1]), {Path("a")}], [{1}, {"a"}]),
    ([collections.deque([1, 2], 3), collections.deque(), range(1, 6, 2)], [[1, 2], [], [1, 3, 5]]),
    ([Path("/data/x"), Path(), PureWindowsPath("C:/a/b")], ["/data/x", ".", "C:\\a\\b"]),
    ([datetime.timedelta(minutes=90), datetime.time(1, 2)], ["1:30:00", "01:02:00"]),
    ([fractions.Fraction(1, 3), re.compile("a+"), bytearray(b"\xff")], ["1/3", "a+", b"\xff"]),
    (uuid.UUID(int=5), "00000000-0000-0000-0000-000000000005"),
    ([np.float64(0.001), np.float32(0.5), np.int64(-3), np.True_], [0.001, 0.5, -3, True]),
    (
        [np.str_("é"), np.str_(""), np.datetime64("2020-01-02")],
        ["é", "", datetime.date(2020, 1, 2)],
    ),
    (np.arange(6, dtype=">i2").reshape(2, 3).T, [[0, 3], [1, 4], [2, 5]]),
    ([np.array(["a", "bc"]), np.array(2.0), np.zeros((2, 0))], [["a", "bc"], 2.0, [[], []]]),
    (np.array([[1, "a"], [None, Path("p")]], object).T, [[1, None], ["a", "p"]]),
    ([np.dtype("f4"), np.float32], ["float32", "numpy.float32"]),
    ([torch.device("cuda", 1), torch.device("cpu")], ["cuda:1", "cpu"]),
    (torch.arange(6).reshape(2, 3).T[1:], [[1, 4], [2, 5]]),
    ([torch.tensor([1.5, -2]).bfloat16(), torch.tensor(True)], [[1.5, -2.0], True]),
    (torch.nn.Parameter(torch.ones(2)), [1.0, 1.0]),
]


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "c.yaml").write_text(text)
        return configs.plain(tk.load_config(tmp_path / "c.yaml"))

    return read


@pytest.mark.parametrize("flow", [False, True])
@pytest.mark.parametrize(("value", "expected"), DUMPED)
def test_a_dumped_value_reads_as_its_plain_value(read, value, expected, flow):
    assert repr(read(yaml.dump({"x": value}, default_flow_style=flow))) == repr({"x": expected})


def test_what_ruamel_has_read_and_pyyaml_has_dumped_is_plain(read):
    text = """
    lr: !!python/object/new:ruamel.yaml.scalarfloat.ScalarFloat {args: [0.1], state: {_prec: 1}}
    amp: !!python/object/new:ruamel.yaml.scalarbool.ScalarBoolean {args: [1], state: {_a: 1}}
    extra: !!python/object:ruamel.yaml.comments.CommentedMap {_ok: !!set {}, _ref: []}
    tags: !!python/object:ruamel.yaml.comments.CommentedSeq {_yaml_format: {}}
    """
    assert repr(read(text)) == repr({"lr": 0.1, "amp": True, "extra": {}, "tags": []})


@pytest.mark.parametrize("kind", [collections.OrderedDict, Mirrored, argparse.Namespace, Munch])
def test_the_whole_config_may_be_an_object(read, kind):
    assert read(yaml.dump(kind(lr=np.float64(0.1), run_id="007"))) == {"lr": 0.1, "run_id": "007"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("!!python/object/apply:pathlib._local.PosixPath [/a/b]", "/a/b"),
        ("!!python/object/apply:builtins.getattr [!!python/name:m.Mode '', FAST]", "m.Mode.FAST"),
        ("!!python/object/new:easydict.EasyDict {dictitems: {a: 1}, state: {a: 1}}", {"a": 1}),
        ("!!python/name:torch.bfloat16 ''", "torch.bfloat16"),
        ("!!omap [b: 1, a: 2]", {"b": 1, "a": 2}),
        ("!name:torch.optim.Adam\n  lr: 0.1", {"_tag_": "!name:torch.optim.Adam", "lr": 0.1}),
        ("!new:nn.Linear [4, 2]", {"_tag_": "!new:nn.Linear", "_items_": [4, 2]}),
        ("!!python/name:optim.SGD {lr: 1}", {"_tag_": "!!python/name:optim.SGD", "lr": 1}),
        (
            "!!python/object/apply:optim.SGD {kwds: {lr: 1}}",
            {"_tag_": "!!python/object/apply:optim.SGD", "kwds": {"lr": 1}},
        ),
        ("{<<: !new:A {a: 1}, b: 2}", {"a": 1, "b": 2}),
    ],
)
def test_tags_of_other_versions_and_tools(read, text, expected):
    assert read(f"x: {text}") == {"x": expected}


def test_what_has_no_plain_value_keeps_its_class(read):
    loss, make = read(yaml.dump({"x": [torch.nn.L1Loss(), functools.partial(max, 1)]}))["x"]
    assert loss["_tag_"] == "!!python/object:torch.nn.modules.loss.L1Loss"
    assert loss["reduction"] == "mean"
    assert make["_tag_"] == "!!python/object/apply:functools.partial"


def test_a_named_module_is_not_imported(read, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Mode: ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert read("x: !!python/object/apply:planted.Mode [fast]") == {"x": "fast"}
    assert "planted" not in sys.modules


_RANGE = "!!python/object/apply:builtins.range"
_HOLLOW = yaml.dump({"x": np.zeros((7, 0))}).replace("- 7", f"- {10**12}")
_CHAIN = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(1200))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nx: &x !!python/object:a.B {me: *x}", r"line 2: \*x makes an object contain itself"),
        ("x: !new:A {_tag_: 1}", "line 1: the tag !new:A is kept under '_tag_'"),
        (f"x: {_RANGE} [0, {10**12}, 1]", "line 1: .* 1,000,000 values"),
        (f"x: &x {_RANGE} [0, 9999, 1]\ny: [{'*x, ' * 200}]", "line 2: .* 1,000,000 values"),
        (yaml.dump({"x": torch.ones(1).expand(10**6, 10**6)}), "line 1: .* 1,000,000 values"),
        (_HOLLOW, "line 1: .* 1,000,000 values"),
        (_CHAIN, "line 65: .* 64 levels"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 400}]", "line 2: .* 32 MB"),
    ],
    ids=["cycle", "key", "range", "ranges", "expanded", "hollow", "chain", "text"],
)
def test_what_cannot_be_a_config_is_refused_where_it_stands(read, text, message):
    with pytest.raises(tk.InvalidInputError, match=message):
        read(text)


def test_a_mangled_dump_is_read_or_refused_with_its_line(read):
    chance = random.Random(0)
    dumps = [yaml.dump({"x": value}).splitlines() for value, _ in DUMPED]
    outcomes = set()
    for _ in range(600):
        lines = list(chance.choice(dumps))
        at = chance.randrange(len(lines))
        word = chance.choice(["-1", "[]", "{}", "null", "O8", "U1", "1.5", "!!binary /////w=="])
        lines[at] = chance.choice(["", re.sub(r"\S+$", word, lines[at])])
        try:
            outcomes.add(type(read("\n".join(lines))))
        except tk.InvalidInputError as error:
            assert ", line " in str(error)
            outcomes.add(None)
    assert outcomes == {dict, None}


def test_omegaconf_is_resolved_as_far_as_it_goes(registry):
    typed = {
        "lr": 0.1,
        "ckpt": "???",
        "out": "${hydra:run.dir}/x",
        "loop": "${loop}",
        "more": ["???", "${lr}", "${absent}", {"from": "${ckpt}", "home": "${oc.env:NO_SUCH}"}],
    }
    with registry.start_run("r", config=OmegaConf.create(typed)):
        pass
    typed["more"][1] = 0.1
    assert registry.run("r").config == typed
