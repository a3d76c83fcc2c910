"""Checks what the user passes to a profiler, and takes a dataset apart into batches."""

import dataclasses
import numbers
import operator
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, repeat
from typing import Any

import jax

from nnxprof.processing.base.errors import NnxprofError


class ArgumentError(NnxprofError, ValueError):
    """Also a ValueError, which is what code written for stormlog catches."""


def check_count(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def training_epochs(dataset: Any, epochs: int, steps: int | None) -> Iterator[Iterator[Any]]:
    """Each epoch's batches. No batch is drawn from `dataset` and then left unused."""
    if callable(dataset) and not isinstance(dataset, Iterable):
        sources: Iterable[Any] = (dataset() for _ in range(epochs))
    elif isinstance(dataset, Iterator) and epochs > 1 and _ends(dataset, steps):
        sources = _replayed(islice(dataset, steps), epochs)
    else:
        sources = repeat(dataset, epochs)
    return (islice(_training_batches(source), steps) for source in sources)


def inference_batches(data: Any, batch_size: int) -> Iterator[Any]:
    """Slices of an array or a dict of arrays, or else the items of `data` as they are."""
    if not _is_columns(data):
        return _iterate(data, "data")
    columns, rows = _columns(data)
    starts = range(0, rows, batch_size)
    return (_take(columns, slice(start, start + batch_size)) for start in starts)


def _ends(iterator: Iterator[Any], steps: int | None) -> bool:
    # With a limit on the steps, a generator may be endless. It goes on from where it was.
    return steps is None or operator.length_hint(iterator) > 0


def _replayed(batches: Iterator[Any], epochs: int) -> Iterator[Iterable[Any]]:
    kept = []

    def keeping() -> Iterator[Any]:
        for batch in batches:
            kept.append(batch)
            yield batch

    yield keeping()
    yield from repeat(kept, epochs - 1)


def _training_batches(source: Any) -> Iterator[Any]:
    if not isinstance(source, Mapping):
        return _iterate(source, "dataset")
    columns, rows = _columns(source)
    return (_take(columns, row) for row in range(rows))


def _iterate(source: Any, argument: str) -> Iterator[Any]:
    try:
        batches: Iterator[Any] = iter(source)
    except TypeError as error:
        raise ArgumentError(
            f"{argument} gave no batches: {type(source).__name__} is not iterable. "
            "Pass a list or generator of batches, an array, or a dict of arrays."
        ) from error
    return batches


def _is_columns(data: Any) -> bool:
    if isinstance(data, Mapping) or hasattr(data, "shape"):
        return True
    is_named_tuple = isinstance(data, tuple) and hasattr(data, "_fields")
    return is_named_tuple or (dataclasses.is_dataclass(data) and not isinstance(data, Iterable))


def _columns(data: Any) -> tuple[Any, int]:
    """`data` as a pytree, and the length that its arrays share."""
    if isinstance(data, Mapping) and jax.tree_util.all_leaves([data]):
        data = dict(data)
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(data):
        name = f"data{jax.tree_util.keystr(path)}"
        if not getattr(leaf, "shape", ()):
            raise ArgumentError(
                f"{name} is not an array with a batch axis, so it cannot be sliced into batches. "
                "Make it one, or pass a list of ready batches."
            )
        lengths[name] = leaf.shape[0]
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ArgumentError(f"The arrays must have the same number of rows, but {found}.")
    return data, next(iter(lengths.values()), 0)


def _take(columns: Any, rows: int | slice) -> Any:
    return jax.tree.map(lambda column: column[rows], columns)
