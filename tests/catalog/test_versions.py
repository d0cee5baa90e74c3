from tensorkeep.catalog import versions
from tensorkeep.catalog.versions import Details
from tests.faults.states import train
from tests.support import repo_of


def test_an_alias_moves_only_within_its_model_and_children_are_found(any_registry):
    registry = any_registry
    first, second = train(registry, "a", [1, 2])
    mean, live = registry.average([first, second], run="mean"), Details(("live", "old"))
    with repo_of(registry).change() as tx:
        versions.confirm(tx, first.id, {("net", "1"): live, ("other", "1"): live})
        versions.confirm(tx, mean.id, {("net", "2"): Details()})
        versions.describe(tx, mean.id, ("net", "2"), Details(("live",)))
    assert [(each.name, each.aliases, each.checkpoint) for each in registry.versions()] == [
        ("net", ("old",), first),
        ("net", ("live",), mean),
        ("other", ("live", "old"), first),
    ]
    assert [each.version for each in registry.versions("mean")] == [2]
    assert (registry.children(second), registry.children(mean)) == ([mean], [])
