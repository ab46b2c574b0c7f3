"""Many documents' values in one flat array, cut by offsets. Arrow's binary kernels do the copying."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.keys import Array


def offsets_of(sizes: Array | list[int]) -> Array:
    """Where each document starts, and lastly where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=offsets[1:])
    return offsets


def narrowest(highest: int) -> np.dtype[np.generic]:
    """Return the smallest little-endian integer type that holds this number."""
    return np.min_scalar_type(highest).newbyteorder("<")


def as_binary(values: Array, offsets: Array) -> pa.Array:
    """View the values as an Arrow array with one binary item for each document."""
    buffers = [None, pa.py_buffer(offsets.astype(np.int64) * values.itemsize), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def flat(documents: pa.Array, like: Array) -> Array:
    """Undo `as_binary`: view the documents as one flat array of the same type as `like`."""
    _, offsets, data = documents.buffers()
    start, stop = np.frombuffer(offsets, np.int64)[[documents.offset, documents.offset + len(documents)]].tolist()
    return np.frombuffer(data or b"", like.dtype, (stop - start) // like.itemsize, start)


def take(values: Array, starts: Array, sizes: Array, order: Array | None = None) -> Array:
    """Concatenate the slices of `values` with these starts and sizes, in `order` if that is given.

    The starts must ascend, and the slices must not overlap.
    """
    if not len(starts):
        return values[:0]
    if order is None and np.array_equal(starts[1:], (starts + sizes)[:-1]):
        return values[starts[0] : starts[-1] + sizes[-1]]
    stretches_and_gaps = as_binary(values, np.column_stack([starts, starts + sizes]).ravel())
    return flat(stretches_and_gaps.take(2 * (np.arange(len(starts)) if order is None else order)), values)


def enclose(values: Array, offsets: Array, head: list[int], tail: list[int]) -> Array:
    """Put `head` before each document and `tail` after it."""
    if len(offsets) == 1:
        return values[:0]
    before, after, between = (
        pa.scalar(np.array(items, values.dtype).tobytes(), pa.large_binary()) for items in (head, tail, [])
    )
    return flat(pc.binary_join_element_wise(before, as_binary(values, offsets), after, between), values)


def boundary_mask(offsets: Array, eos: bool) -> Array:
    """The text mask of documents that have no unscored span."""
    mask = np.ones(offsets[-1], bool)
    mask[offsets[:-1]] = False
    if eos:
        mask[offsets[1:] - 1] = False
    return mask
