"""Recognise the file that an evaluation scored, by the samples that it refers to.

A hash of the whole file would take minutes for a large one, and would not cover the files that it
links to.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from blake3 import blake3

from tensorkeep.errors import TensorkeepError
from tensorkeep.records import Evaluation
from tensorkeep.samples.inspector import Inspector

_MAX_VALUES = 2**18


def was_scored(file: Inspector, evaluation: Evaluation) -> bool:
    """Tell whether a file holds the samples that an evaluation's `details` refer to.

    It compares the number of samples, and the input and label of each of the worst. So the file's
    name, place and compression do not matter, and neither does its size to the time taken.

    Args:
        file: The open file.
        evaluation: One that `Registry.evaluations` listed.

    Returns:
        False if they differ or cannot be read, or if the details have no `fingerprint`.

    Example:
        with tk.Inspector("val.h5") as file:
            assert tk.was_scored(file, registry.evaluations("digits@best")[0])
    """
    details = evaluation.details
    known, worst = details.get("fingerprint"), details.get("worst_cases") or details.get("worst")
    if not known or not worst:
        return False
    group, fields = known["group"], known["fields"]
    try:
        return file.sample_count(group) == known["samples"] and all(
            known["digests"].get(index) == digest
            for index, digest in _digests(file, group, fields, [each["index"] for each in worst])
        )
    except TensorkeepError:
        return False


def fingerprint(
    file: Inspector, group: str, fields: Sequence[str], indices: Sequence[int]
) -> dict[str, Any]:
    """What `was_scored` compares, as plain JSON values."""
    return {
        "group": group,
        "fields": [*fields],
        "samples": file.sample_count(group),
        "digests": dict(_digests(file, group, fields, indices)),
    }


def _digests(
    file: Inspector, group: str, fields: Sequence[str], indices: Sequence[int]
) -> Iterator[tuple[str, str]]:
    for rank, index in enumerate(indices):
        # The rank counts too. Details are merged, so an older release that scores the checkpoint
        # again leaves this fingerprint beside its own list of samples.
        found, hasher = file.sample(index, group).fields, blake3(str(rank).encode())
        for node, place in (found[name] for name in fields if name in found):
            shape = (node.shape or ())[len(place) :]
            values = file.read(node.path, place + _middle(shape))
            hasher.update(repr(shape).encode())
            if node.numeric:
                hasher.update(np.asarray(values, values.dtype.newbyteorder("<")).tobytes())
            else:
                hasher.update(ascii(values.tolist()).encode())
        yield str(index), hasher.hexdigest(8)


def _middle(shape: Sequence[int]) -> tuple[slice, ...]:
    """All of an ordinary image, and the centre of a scan, whose margins are often blank."""
    block = [*shape]
    while math.prod(block) > _MAX_VALUES:
        block[block.index(max(block))] //= 2
    return tuple(slice((a - b) // 2, (a + b) // 2) for a, b in zip(shape, block, strict=True))
