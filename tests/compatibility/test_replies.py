import re
import signal
import sys
from functools import partial
from pathlib import Path

from tests.compatibility.replies import Replies
from tests.server.serving import Server


def recorded(name):
    return set(Path(__file__).with_name(name).read_text().splitlines())


def matches(pattern, lines):
    return {found[1] for line in lines if (found := re.fullmatch(pattern, line))}


def test_the_routes_and_the_json_outputs_are_the_recorded_ones(
    registry, cli, tmp_path, monkeypatch, request
):
    monkeypatch.chdir(tmp_path)
    # `eval` adds to the path, and `schedule` installs handlers.
    monkeypatch.setattr(sys, "path", list(sys.path))
    for stop in (signal.SIGINT, signal.SIGTERM):
        request.addfinalizer(partial(signal.signal, stop, signal.getsignal(stop)))
    with Server(registry, tmp_path) as server:
        now = Replies(server, cli).collect()
    written = tmp_path / "replies.txt"
    written.write_text("".join(f"{line}\n" for line in sorted(now)))

    before = recorded("replies.txt")
    assert before - now == set(), "programs that use these would break"
    offered = matches(r"([A-Z]+ /\S+)", now) | matches(r"(.* --json)", recorded("public.txt"))
    called = matches(r"(\S+ \S+) 2\d\d .*", now) | matches(r"(.* --json) .*", now)
    assert offered - called == set(), "call these in replies.py"
    items = {f"{each}[]" for each in matches(r"(.* \$.*): array", now)}
    unseen = (items | matches(r"(.*): null", now)) - matches(r"(.*): (?!null).*", now)
    assert unseen == set(), "give these a value in replies.py"
    assert now - before == set(), f"add these from {written}, if they are to be supported for good"
