"""Killing a piece of work, or the server that it talks to, at one of its steps."""

import signal
from functools import partial

from tests.faults import disk
from tests.faults.processes import Child, die_at


def interrupted(registry, say, work, step):
    """The countdown starts when the work says that it is ready."""
    work(registry, lambda message: die_at(step) if message == "ready" else say(message))


def kill_the_client(site, work, step):
    """Returns whether it died, and the steps of the saves that were acknowledged."""
    with site.serving(), Child(site.client, interrupted, work, step) as child:
        return child.wait(), child.heard


def kill_the_server(site, work, step, number=signal.SIGKILL):
    """The work must succeed, since the server is back at once."""
    server, heard = site.servers[0], []

    def say(message):
        if message != "ready":
            assert site.registry.get(f"a@{message}").id in disk.marked(site.registry)
            heard.append(message)

    with site.serving((step, number)):
        work(site.client, say)
    return server.struck, heard


KILLS = {
    "client": kill_the_client,
    "server": kill_the_server,
    "sigterm": partial(kill_the_server, number=signal.SIGTERM),
}
