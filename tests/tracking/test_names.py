import pytest
from hypothesis import example, given, strategies as st
from mlflow.utils import validation

from tensorkeep.errors import InvalidInputError
from tensorkeep.records import Checkpoint, moment
from tensorkeep.tracking import names, uris

_names = st.text(min_size=1) | st.text("a./_@ ", min_size=1, max_size=6)


@given(st.sets(_names, max_size=8))
@example({"mAP@0.5", "mAP_0.5", "mAP#0.5", "a//b", "a/b", "x" * 400, "x" * 401, "..a", "."})
def test_any_names_become_distinct_keys_that_mlflow_accepts(given_names):
    keys = {names.key(name) for name in given_names}
    assert len(keys) == len(given_names)
    for key in keys:
        validation._validate_metric(key, 1.0, 0, 0)
        validation._validate_param(key, "")


def test_a_legal_name_is_kept():
    assert names.key("val/Größe top-1.x") == "val/Größe top-1.x"


@pytest.mark.parametrize(
    ("name", "alias"),
    [("a/b", None), ("a:b", None), (" ", None), ("a", "latest"), ("a", "V2"), ("a", "my best")],
)
def test_a_promotion_that_mlflow_would_refuse_is_refused_first(name, alias):
    with pytest.raises(InvalidInputError):
        names.check_promotion(name, alias)


def test_a_checkpoint_uri_holds_no_password_and_reads_back():
    checkpoint = Checkpoint("abc1", "p & q", "r..*?", 1, {}, 0, moment(0))
    uri = uris.of_checkpoint(checkpoint, "postgresql://ann:secret@db:5433/runs?password=secret")
    assert ".." not in uri
    assert uris.pointer(uri)[:3] == ("abc1", "p & q/r..*?", "postgresql://ann@db:5433/runs")


def test_a_password_is_hidden_also_where_an_error_quotes_it_alone():
    message = names.failure("http://ann:p%40ss@host", ValueError("login p@ss refused"))
    assert message == "MLflow at http://ann:***@host failed: login *** refused."


def test_an_address_without_its_scheme_is_named_as_the_cause():
    assert "http://localhost:5000" in names.failure("localhost:5000", ValueError("file store"))
