"""The samples that the URL chooses in a file, and what they leave out."""

from collections import defaultdict
from dataclasses import dataclass

import tensorkeep as tk
from tensorkeep_dashboard.components import pictures, url, words
from tensorkeep_dashboard.components.display import note
from tensorkeep_dashboard.components.markup import Html, concat, link

_NAMED = 8


@dataclass(frozen=True)
class SampleSet:
    """`only` names the fields, as `fields=` does. `reason` is what to say if `count` is 0."""

    file: tk.Inspector
    group: str
    only: list[str] | None
    count: int
    reason: str

    @classmethod
    def in_url(cls, file: tk.Inspector, sets: list[str]) -> "SampleSet":
        group = url.get("group") or next(iter(sets), "/")
        only = url.values("only") or None
        try:
            count, reason = file.sample_count(group, fields=only), f"{group} holds no samples."
        except tk.TensorkeepError as error:
            count, reason = 0, str(error)
        return cls(file, group, only, count, reason)

    def at(self, index: int) -> tuple[tk.Sample, dict[str, pictures.Field]]:
        sample = self.file.sample(index, self.group, fields=self.only)
        return sample, pictures.sample_fields(self.file, sample)

    def note_left_out(self) -> None:
        """Name what is part of no sample, and offer arrays of another length as samples."""
        paths = self.file.left_out(self.group, fields=self.only)
        if not paths:
            return
        nodes = [self.file.node(path) for path in paths[:_NAMED]]
        parts = [concat(", " if i else "", self._described(node)) for i, node in enumerate(nodes)]
        more = f" and {len(paths) - _NAMED:,} more" if paths[_NAMED:] else None
        note("Not part of these samples: ", *parts, more, ".", *self._other_lengths(nodes))

    def _described(self, node: tk.Node) -> Html:
        about = words.shape(node.shape) if node.kind == "dataset" else node.kind
        address = url.to("samples", file=url.get("file"), view="tree", path=node.path)
        return concat(link(address, node.path), f" ({'unreadable' if node.problem else about})")

    def _other_lengths(self, nodes: list[tk.Node]) -> list[Html]:
        lengths = defaultdict(list)
        for node in nodes:
            if node.shape and node.shape[0] and not node.problem:
                lengths[node.shape[0]].append(node)
        links = []
        for length, arrays in lengths.items():
            # A row of class names or of means is no set of samples.
            if len(arrays) > 1 or len(arrays[0].shape or ()) > 2:
                group = arrays[0].path.rpartition("/")[0]
                names = [a.name for a in arrays if a.path == f"{group}/{a.name}"]
                view = {"file": url.get("file"), "view": url.get("view", "sample")}
                address = url.to("samples", **view, group=group or "/", only=names)
                links.append(concat(" ", link(address, f"Browse the {length:,} rows instead.")))
        return links
