from datetime import timedelta

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.retention.policy import from_rules
from tensorkeep.units import format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({}, "would keep nothing"),
        ({"last": 0}, "at least 1"),
        ({"last": -1}, "at least 1"),
        ({"last": 1.5}, "whole number"),
        ({"last": True}, "whole number"),
        ({"last": float("nan")}, "whole number"),
        ({"last": "²"}, "whole number"),
        ({"last": 1, "optimizer_last": 0}, "at least 1"),
        ({"best": "loss"}, "loss:min"),
        ({"best": "loss:lowest"}, "min"),
        ({"best": []}, "would keep nothing"),
        ({"best": "loss:min", "top": 0}, "at least 1"),
        ({"last": 1, "top": 3}, "Add best"),
        ({"optimizer_last": 2, "idle": "1d", "max_bytes": "1GB"}, "would keep nothing"),
        ({"within": 2}, "with a unit"),
        ({"within": "2"}, "with a unit"),
        ({"within": "-2d"}, "positive"),
        ({"within": "soon"}, "not a length of time"),
        ({"within": "3M"}, "not a length of time"),
        ({"within": "1,5h"}, "not a length of time"),
        ({"within": "9999999999999d"}, "not a length of time"),
        ({"last": 1, "max_bytes": "lots"}, "not a size"),
        ({"last": 1, "max_bytes": "1,5GB"}, "not a size"),
        ({"last": 1, "max_bytes": 0}, "not a size"),
    ],
)
def test_a_policy_that_cannot_be_meant_is_refused(rules, message):
    with pytest.raises(tk.InvalidInputError, match=message):
        tk.Keep(**rules)


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        *[("90m", 1.5), ("12h", 12), ("2d", 48), ("4w", 672), ("1d12h", 36), ("1.5d", 36)],
        *[(" 2 days ", 48), ("2D", 48), ("1 Week", 168), ("30 min", 0.5), (timedelta(1), 24)],
    ],
)
def test_lengths_of_time_are_read_as_people_write_them(text, hours):
    assert parse_duration(tk.Keep(within=text).within, "within") == timedelta(hours=hours)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[("200GB", 200 * 10**9), ("200 gb", 200 * 10**9), ("1.5TiB", 3 * 2**39)],
        *[("500M", 5 * 10**8), ("4KiB", 4096), ("123", 123), (123, 123), (2e9, 2 * 10**9)],
    ],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(tk.Keep(last=1, max_bytes=text).max_bytes) == size


@pytest.mark.parametrize(
    ("size", "text"), [(0, "0 B"), (999, "999 B"), (999_600, "1 MB"), (1_234_000_000, "1.23 GB")]
)
def test_sizes_are_shown_with_three_digits(size, text):
    assert format_size(size) == text


def test_a_policy_survives_the_trip_through_plain_rules():
    keep = tk.Keep(last=np.int64(3), best=["loss:min", "acc:max"], top=2, idle=timedelta(days=30))
    assert from_rules(keep.to_dict()) == keep
    assert tk.Keep(last="3", best=["loss:min"]).to_dict() == {"last": 3, "best": "loss:min"}


def test_rules_may_be_spelled_as_flags():
    assert from_rules({"Last": 3, "optimizer-last": 2}) == tk.Keep(last=3, optimizer_last=2)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"lats": 3}, "Did you mean `last`"),
        ({"last": 3, "optimizer_last": 1, "optimizer-last": 2}, "twice"),
    ],
)
def test_a_misspelled_or_repeated_rule_is_named(rules, message):
    with pytest.raises(tk.InvalidInputError, match=message):
        from_rules(rules)
