"""The draft of an average: which tensors are computed, which copied, and which stored already."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

import torch

from tensorkeep.errors import MismatchError
from tensorkeep.store.draft import Content, Draft
from tensorkeep.store.manifest import Tensor
from tensorkeep.store.packs import BLOCK
from tensorkeep.weights.average.alignment import Alignment
from tensorkeep.weights.average.mean import Term, mean_dtype, write_means
from tensorkeep.weights.average.scratch import Scratch
from tensorkeep.weights.load.into_tensors import empty_like_saved
from tensorkeep.weights.save.capture import SMALL, CapturedTensor, lay_out
from tensorkeep.weights.stored_checkpoint import Span, StoredCheckpoint


def averaged(alignment: Alignment, weights: Sequence[float], scratch: Scratch) -> Draft:
    """Compute the mean into `scratch`, which the draft then reads from."""
    # An input that does not count is not read: 0 times its -inf would be NaN.
    terms = [Term(*pair) for pair in zip(alignment.inputs, weights, strict=True) if pair[1]]
    shared = {*alignment.averaged, *alignment.packed}
    tensors, sizes = _layout(alignment, terms)
    starts = [0, *accumulate(sizes)]
    contents = [
        Content(size, partial(scratch.blocks, start, size), steady=False)
        for start, size in zip(starts, sizes, strict=False)
    ]

    def write(index: int, offset: int, data: memoryview) -> None:
        (piece,) = tensors[index].pieces
        scratch.write(starts[piece.blob] + piece.offset + offset, data)

    differing = write_means(terms, sorted(i for i in shared if not _same_place(terms, i)), write)
    if names := [name for index, name in alignment.packed.items() if index in differing]:
        raise MismatchError(
            "Quantized and sparse weights cannot be averaged, and these are not the same in all "
            f"the checkpoints: {', '.join(names)}. Average the dense weights, then convert the "
            "result."
        )
    # What all have alike is copied, as the arithmetic would change -0.0 and float64's last bit.
    frozen, rest = sorted(shared - differing), [i for i in range(len(tensors)) if i not in shared]
    for stored, indices in ((terms[-1].stored, frozen), (alignment.inputs[-1], rest)):
        copied = []
        for index in indices:
            if content := _own_blob(stored, index):
                contents[tensors[index].pieces[0].blob] = content
            else:
                copied.append(index)
        write_means([Term(stored, 1.0)], copied, write)
    return Draft(alignment.tree, tensors, contents)


def _layout(alignment: Alignment, terms: Sequence[Term]) -> tuple[list[Tensor], list[int]]:
    """The result's tensors and the sizes of its blobs, laid out as a save would."""
    forms, meta = [*alignment.inputs[-1].manifest.tensors], torch.device("meta")
    for index in alignment.averaged:
        dtypes = {term.stored.manifest.tensors[index].dtype for term in terms}
        forms[index] = forms[index]._replace(dtype=mean_dtype(dtypes))
    tensors, groups = lay_out(
        [CapturedTensor(empty_like_saved(form, meta), False, None) for form in forms]
    )
    return tensors, [group.size for group in groups]


def _same_place(terms: Sequence[Term], index: int) -> bool:
    """Whether the manifests alone show that the tensor is the same in all."""
    places = ((stored.manifest.tensors[index].dtype, stored.places(index)) for stored, _ in terms)
    first = next(places)
    return all(place == first for place in places)


def _own_blob(stored: StoredCheckpoint, index: int) -> Content | None:
    """The blob that is exactly this tensor. It is read only if the registry asks for it again."""
    tensor = stored.manifest.tensors[index]
    if tensor.size < SMALL or len(tensor.pieces) > 1:
        return None
    blob = stored.manifest.blobs[tensor.pieces[0].blob]

    def blocks() -> Iterator[memoryview]:
        for start in range(0, blob.size, BLOCK):
            block = memoryview(bytearray(min(BLOCK, blob.size - start)))
            stored.fill([Span(index, start, block)])
            yield block

    return (
        Content(blob.size, blocks, steady=False, id=blob.id) if blob.size == tensor.size else None
    )
