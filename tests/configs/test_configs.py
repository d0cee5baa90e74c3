import argparse
import dataclasses
import datetime
import enum
import math
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, strategies as st
from munch import Munch

from tensorkeep import configs
from tensorkeep.configs import Naming, flatten_config, naming, placed, plain, redacted, to_yaml
from tensorkeep.errors import InvalidInputError, NotFoundError
from tests.support import sample


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        path = tmp_path / "train.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return configs.load_config(path, overrides)

    return load


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-4", 0.0001),
        ("!!float 1e-4", 0.0001),
        ("1.5E3", 1500.0),
        ("-.5", -0.5),
        ("0.", 0.0),
        ("\xa00.5\xa0", 0.5),
        ("note:\xa0fragile", "note:\xa0fragile"),
        (".inf", math.inf),
        ("'1e-4'", "1e-4"),
        ("!!str 5", "5"),
        ("100_000", 100000),
        ("010", 10),
        ("0x1F", 31),
        ("12:30:00", "12:30:00"),
        ("12e4567", "12e4567"),
        ("yes", True),
        ("~", None),
        ("=", "="),
        ("2024-02-29", datetime.date(2024, 2, 29)),
        ("2024-13-45", "2024-13-45"),
        ("!!python/tuple [1, 2]", (1, 2)),
        ("!!set {a, b}", {"a", "b"}),
        ("!!python/name:torch.nn.ReLU ''", "torch.nn.ReLU"),
        ("!include other.yaml", "!include other.yaml"),
        ("${a.b}", "${a.b}"),
        ("'@net'", "@net"),
        ("@net", "@net"),
        ("[@net, 1, @loss]", ["@net", 1, "@loss"]),
        ("$torch.device('cuda:0')", "$torch.device('cuda:0')"),
        ("$@net.parameters()", "$@net.parameters()"),
    ],
)
def test_a_value_means_what_its_author_meant(load, text, expected):
    value = load(f"x: {text}\n").x
    assert (type(value), value) == (type(expected), expected)


def test_python_tags_are_inert_data(load, tmp_path):
    folder = tmp_path / "made"
    config = load(
        f"x: !!python/object/apply:os.mkdir ['{folder}']\ny: !!python/object:a.B {{c: 1}}"
    )
    call = {"_tag_": "!!python/object/apply:os.mkdir", "_items_": [str(folder)]}
    assert config == {"x": call, "y": {"c": 1}}
    assert not folder.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_read_alike_however_they_were_saved(load, encoding, newline):
    text = "---\nname:\tZoë\t\nnet:\n  depth: 3\n---\n".replace("\n", newline)
    assert load(text.encode(encoding)) == {"name": "Zoë", "net": {"depth": 3}}


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later(load):
    config = load("a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc:\n  y: 3\n  <<: [*a, *b]\n")
    assert config.c == {"x": 1, "y": 3, "z": 2}


def test_awkward_keys_are_kept(load):
    config = load("items: {keys: 1, update: 2}\nkeys: 3\nweights: {0: 0.5}\non: 4\n")
    assert config == {"items": {"keys": 1, "update": 2}, "keys": 3, "weights": {0: 0.5}, "on": 4}
    assert flatten_config(plain(config))["items.keys"] == 1


def test_a_key_may_be_repeated_with_the_same_value(load):
    assert load("a: 1\nb: .nan\na: 1\nb: .nan\n").a == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3\n", "line 3: 'a' was already given another value on line 1"),
        ("a:\n\tb: 1\n", "line 2: a tab"),
        ("a:\n  b: 1\n\tc: 1\n", "line 3: a tab"),
        ("a:\n\xa0\xa0b: 1\n", "line 2: a no-break"),
        ("", "line 1: the file is empty"),
        ("# nothing\n", "line 1: the file is empty"),
        ("# list\n- a\n", "line 2: the file holds a list"),
        ("a: 1\n---\nb: 2\n", "line 3: a second document"),
        ("a: [1\nb: 2\n", "line 2: not valid YAML"),
        ("a: 1\nb: !!float fast\n", "line 2: the value is not a valid float"),
        ("a: &a [*a]\n", r"line 1: \*a names no anchor"),
        ("a: {{name}}\n", "line 1: a mapping is used as a key"),
        ("a: [${b}]\n", "line 1: .* in quotes"),
        ("a:\xa01\nb: 2\n", "line 1: a no-break space follows"),
        ("a:\n  b:\xa01\n", "line 2: a no-break space follows"),
        ("a:\n- b:\xa01\n", "line 2: a no-break space follows"),
        ("```yaml\na: 1\n```\n", "line 1: .* Markdown fence"),
        ("a: {<<: 3}\n", "line 1: `<<` takes a mapping"),
        (b"a: 1\nb: caf\xe9 noir\n", "line 2: .*UTF-8"),
        pytest.param("a: " + "[" * 500, "line 1: .* 64 levels", id="deep"),
    ],
)
def test_a_fault_is_reported_with_file_and_line(load, text, message):
    with pytest.raises(InvalidInputError, match=rf"train\.yaml, {message}"):
        load(text)


def test_aliases_that_expand_without_bound_are_refused(load):
    lines = ["a0: &a0 [x]"] + [f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]" for n in range(1, 30)]
    with pytest.raises(InvalidInputError, match="1,000,000 values"):
        load("\n".join(lines))
    with pytest.raises(InvalidInputError, match="32 MB"):
        load(f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]")


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(NotFoundError, match=r"absent\.yaml"):
        configs.load_config(tmp_path / "absent.yaml")
    with pytest.raises(InvalidInputError, match="directory"):
        configs.read_yaml(tmp_path)


def test_overrides_reach_any_key_and_only_that_key(load):
    config = load(
        "a: &a {lr: 1}\nb: *a\nsizes: [1, 2]\nw: {0: 1}\nx.y: 1\nnote: a\nempty:\n",
        *("a.lr=3e-4", "sizes.1=[5, 6]", "w.0=no", "x.y=2", "note=try #2: a=b", "empty.k='7'"),
    )
    assert config == {
        "a": {"lr": 0.0003},
        "b": {"lr": 1},
        "sizes": [1, [5, 6]],
        "w": {0: False},
        "x.y": 2,
        "note": "try #2: a=b",
        "empty": {"k": "7"},
    }


def test_an_override_of_an_unknown_key_adds_it_and_warns(load, caplog):
    assert load("optimizer: {lr: 1}", "optimiser.lr=2").optimiser.lr == 2
    assert "Did you mean 'optimizer'?" in caplog.text


@pytest.mark.parametrize("override", ["lr", "=3", "a..b=1", "lr.x=1", "sizes.2=1", "lr=[1"])
def test_a_bad_override_is_refused(load, override):
    with pytest.raises(InvalidInputError, match="override"):
        load("lr: 1\nsizes: [1, 2]", override)


def test_columns_become_lists_and_get_their_modes_after_overrides(load):
    text = "data: {image_cols: t2, label_cols: seg}\ntransforms: {prob: 1}"
    config = load(text, "data.image_cols=[t2, adc]")
    assert config.data.label_cols == ["seg"]
    assert config.transforms.mode == ("bilinear", "bilinear", "nearest")
    assert load(text, "transforms.mode=area").transforms.mode == "area"
    assert load("data: {image_cols: t2}") == {"data": {"image_cols": ["t2"]}}
    assert load("data: mnist\ntransforms: {}") == {"data": "mnist", "transforms": {}}


@pytest.mark.parametrize("name", ["007", "20240101_1200", "1e5", "1.10", "no", "7"])
def test_a_run_id_names_the_run_as_typed(load, name):
    assert naming(load(f"run_id: {name}")) == Naming(name, None)
    assert naming(load("run_id: a", f"run_id={name}")) == Naming(name, None)


def test_naming_needs_a_run_id_and_a_true_or_false_overwrite():
    assert naming({"overwrite": True, "run_id": None}) is None
    assert naming({"run_id": "a", "overwrite": False}) == Naming("a", False)
    with pytest.raises(InvalidInputError, match="without quotes"):
        naming({"run_id": "a", "overwrite": "false"})


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("output", "a_1/output"),
        ("./logs/", "a_1/logs"),
        (Path("output"), Path("a_1/output")),
        ("/data/out", "/data/out/a_1"),
        ("s3://bucket/out/", "s3://bucket/out/a_1"),
        (None, None),
    ],
)
def test_folders_are_placed_under_the_final_name_once(folder, expected):
    config = {"run_id": "a", "out_dir": folder, "model_dir": "models"}
    first = placed(config, "a_1")
    assert first == {"run_id": "a_1", "out_dir": expected, "model_dir": "models"}
    assert placed(first, "a_1") == first
    assert placed(first, "a_2") == placed(config, "a_2")


def test_a_config_without_a_run_id_is_not_placed():
    assert placed({"log_dir": "logs"}, "a") == {"log_dir": "logs"}


def test_plain_copies_every_kind_of_config():
    class Mode(enum.StrEnum):
        FAST = "fast"

    class Device:
        def __str__(self):
            return "cuda:0"

    @dataclasses.dataclass
    class Config:
        args: object
        mode: Mode = Mode.FAST

    sizes = [np.int64(3), np.float64(0.5), np.bool_(True), np.arange(2)]
    args = argparse.Namespace(
        sizes=sizes, net=Munch({1: (b"x", {2})}), device=Device(), kind=Path, out=Path("o")
    )
    copy = plain(Config(args))
    sizes.clear()
    assert repr(copy) == repr(
        {
            "args": {
                "sizes": [3, 0.5, True, [0, 1]],
                "net": {1: (b"x", {2})},
                "device": "cuda:0",
                "kind": f"{Path.__module__}.Path",
                "out": Path("o"),
            },
            "mode": "fast",
        }
    )
    assert plain(None) == {}


def test_plain_refuses_a_cycle_and_a_path():
    cycle = {}
    cycle["self"] = cycle
    with pytest.raises(InvalidInputError, match="contains itself"):
        plain(cycle)
    with pytest.raises(InvalidInputError, match="load_config"):
        plain("train.yaml")


def test_flatten_loses_no_value():
    config = {"a.b": 1, "a": {"b": 2, 3: [4], "none": {}}}
    assert flatten_config(config) == {"a.b": 1, "a.b'": 2, "a.3": [4], "a.none": {}}


_text = (
    st.text()
    | st.text("0123456789e.-_:", max_size=5)
    | st.sampled_from(["<<", "no", "@a", "a:\xa0b", "1\xa0", "\x85"])
)
_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.dates() | _text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_text, inner, max_size=3),
    max_leaves=8,
)


@given(_values)
def test_written_yaml_reads_back_here_and_in_pyyaml(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_text(to_yaml({"x": value}), encoding="utf-8")
    assert configs.read_yaml(path) == yaml.safe_load(path.read_bytes()) == {"x": value}


def test_written_yaml_has_no_python_tags():
    assert to_yaml(Munch(b=(1,), a=Path("o"))) == "b:\n- 1\na: o\n"


@pytest.mark.parametrize(
    "key",
    ["password", "DB_PASSWORD", "token", "hf_token", "apiKey", "api-key", "aws_secret_access_key"],
)
def test_secrets_are_hidden_at_any_depth(key):
    assert redacted({"a": [{key: "hunter2"}]}) == {"a": [{key: "***"}]}


def test_what_only_sounds_secret_is_shown():
    config = {
        "tokenizer": "gpt2",
        "max_tokens": 5,
        "token_list": ["a"],
        "pad_token": "PAD",
        "think_token": "<think>",
        "use_auth_token": True,
        "key": "image",
        "password_file": "p.txt",
        "url": "http://host:8080/a@b?step=3",
    }
    assert redacted(config) == config


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://ann:p@s/s@db:5432/x", "postgresql://ann:***@db:5432/x"),
        ("redis://:1234@db", "redis://:***@db"),
        ("https://db/x?token=abc&step=3", "https://db/x?token=***&step=3"),
        ("host=db password=abc", "host=db password=***"),
    ],
)
def test_passwords_inside_text_are_hidden(text, shown):
    assert redacted({"uri": text}) == {"uri": shown}


@pytest.mark.parametrize(
    ("name", "key", "expected"),
    [
        ("prostate158_anatomy.yaml", "transforms.mode", ("bilinear", "nearest")),
        ("prostate158_tumor.yaml", "transforms.mode", ("bilinear",) * 3 + ("nearest",)),
        ("lightning_hparams.yaml", "opt.device", "cuda:0"),
        ("hydra_experiment_example.yaml", "logger.wandb.tags", "${tags}"),
        ("train_realesrgan_x4plus.yml", "train.optim_g.lr", 0.0001),
    ],
)
def test_public_configs_load(name, key, expected):
    assert flatten_config(configs.load_config(sample(f"yaml/{name}")))[key] == expected


def test_public_configs_without_python_tags_read_as_in_pyyaml():
    paths = [path for path in sample("yaml").iterdir() if b"!!python" not in path.read_bytes()]
    assert paths
    for path in paths:
        assert configs.read_yaml(path) == yaml.safe_load(path.read_bytes()), path.name
