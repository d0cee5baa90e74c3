"""When deltas are chosen, on a link whose clock the test sets."""

import pytest

import tensorkeep as tk
from tensorkeep.backend.http.link import Link
from tensorkeep.store.cache import Cache

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _default(monkeypatch):
    monkeypatch.delenv("TENSORKEEP_DELTAS")


class Wire:
    """Each `move` is that of a new process."""

    def __init__(self, raw, coded=400e6, upward=False):
        self.speeds, self.upward, self.now = {False: raw, True: coded}, upward, 0.0

    def link(self):
        return Link(Cache("server"), upward=self.upward, clock=lambda: self.now)

    def move(self, size):
        """The bytes that went raw."""
        link, raw = self.link(), 0
        while size:
            limit, coded = link.plan()
            count = size if self.upward else min(size, limit)
            with (meter := link.coded if coded else link.raw):
                self.now += count / self.speeds[coded]
                meter.size += count
            link.settle(count)
            size, raw = size - count, raw + count * (not coded)
        return raw


def test_a_fast_link_never_gets_deltas():
    wire = Wire(1e9)
    assert [wire.move(200 * MIB) for _ in range(5)] == [200 * MIB] * 5


def test_on_a_slow_link_under_a_hundredth_goes_raw():
    wire = Wire(125e6)
    assert 0 < sum(wire.move(200 * MIB) for _ in range(50)) < 100 * MIB


def test_a_small_model_on_a_very_slow_link_is_not_all_spent_on_measuring():
    wire = Wire(1e6)
    assert [wire.move(MIB) for _ in range(4)] == [MIB, 0, 0, 0]


def test_a_change_of_the_link_is_followed_both_ways():
    wire = Wire(1e9)
    wire.move(200 * MIB)
    wire.speeds[False] = 10e6
    assert [wire.move(200 * MIB) for _ in range(2)] == [200 * MIB, 0]
    wire.speeds[False] = 1e9
    assert [wire.move(200 * MIB) for _ in range(2)] == [144 * MIB, 200 * MIB]


def test_deltas_that_turn_out_slower_are_given_up_and_tried_again_later():
    wire = Wire(125e6, coded=50e6)
    assert [wire.move(200 * MIB) // MIB for _ in range(7)] == [2, 200, 200, 200, 200, 200, 24]


@pytest.mark.parametrize(("speed", "raw"), [(125e6, 1), (1e9, 19)])
def test_uploads_begin_with_deltas_and_then_time_the_link_with_one_checkpoint(speed, raw):
    wire = Wire(speed, upward=True)
    assert [wire.move(1024 * MIB) > 0 for _ in range(20)] == [False, *[True] * raw] + [False] * (
        19 - raw
    )


def test_streams_that_share_a_fast_link_do_not_make_it_look_slow():
    wire = Wire(1e9)
    link = wire.link()
    with link.raw, link.raw, link.raw:
        with link.raw:
            wire.now += 0.02
            link.raw.size += 2 * MIB
        link.settle(2 * MIB)
        assert not link.plan()[1]
        link.raw.size += 18 * MIB
    link.settle(18 * MIB)
    assert link.plan() == (256 * MIB, False)


def test_a_setting_that_is_no_choice_is_explained(monkeypatch):
    monkeypatch.setenv("TENSORKEEP_DELTAS", "yes")
    with pytest.raises(tk.InvalidInputError, match="set auto, on or off"):
        Wire(1e9).move(1)
