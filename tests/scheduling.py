"""Which tests share a worker, so that what is slow to start is started once."""

import gc

import pytest

from tests.forking import preload_frameworks

_FOLDERS = {
    "distributed": "frameworks",
    "integrations": "frameworks",
    "training": "frameworks",
    "tracking": "tracking",
    "faults": "faults",
    "dashboard": "dashboard",
}
"""These go first, and then each other file as a whole, so that the workers end together."""


def _group(item):
    return _FOLDERS.get(item.path.parent.name)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    order = [*_FOLDERS.values(), None]
    items.sort(key=lambda item: (order.index(_group(item)), item.path.parent.name != "tests"))
    for item in items:
        name = _group(item) or f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(name))


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would search all the libraries that the tests import.


def pytest_runtest_setup(item):
    if _group(item) == "frameworks":
        preload_frameworks()
