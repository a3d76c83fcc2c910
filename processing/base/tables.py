"""Tables of equally long NumPy columns, and the operations on them."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Bools = NDArray[np.bool_]

_Key = TypeVar("_Key")


class Frozen(msgspec.Struct, frozen=True):
    """Like a frozen dataclass, but defining the class takes microseconds, not a millisecond."""

    def replace(self, **changes: object) -> Self:
        return msgspec.structs.replace(self, **changes)


class Table(Frozen, frozen=True, eq=False):
    """Every field of a subclass is one column."""

    def columns(self) -> dict[str, NDArray[Any]]:
        return msgspec.structs.asdict(self)

    def __len__(self) -> int:
        return len(getattr(self, self.__struct_fields__[0]))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns().values())

    def take(self, rows: Ints | Bools | slice) -> Self:
        """The rows that an index, a mask or a slice picks."""
        return type(self)(**{name: column[rows] for name, column in self.columns().items()})

    def sorted_by(self, column: Ints | Floats) -> Self:
        return self.take(np.argsort(column, kind="stable"))

    @classmethod
    def drain(cls, tables: list[Self]) -> Self:
        """Concatenates `tables` and empties the list, so that the rows are not held twice."""
        if len(tables) < 2:
            return tables.pop() if tables else cls.concatenate([])
        parts = {name: [getattr(x, name) for x in tables] for name in cls.__struct_fields__}
        tables.clear()
        return cls(**{name: np.concatenate(parts.pop(name)) for name in list(parts)})

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """The rows of all `tables`, or an empty table if there are none."""
        if len(tables) == 1:
            return tables[0]
        none = [np.zeros(0, np.int64)]
        columns = ([getattr(x, name) for x in tables] for name in cls.__struct_fields__)
        return cls(*(np.concatenate(parts or none) for parts in columns))


def group(*keys: Ints) -> tuple[Ints, Ints]:
    """Groups equal rows of the columns `keys`, in sorted order.

    Returns one row of each group, and each row's group.
    """
    rows = len(keys[0])
    code: Ints = np.zeros(rows, np.int64)
    size = 1
    for key in keys if rows else ():
        low = int(key.min())
        span = int(key.max()) - low + 1
        if span == 1:
            continue
        if size * span >= 1 << 62 or abs(low) >= 1 << 62:
            key, span = _compact(key)
            code, size = _compact(code)
            low = 0
        if size == 1:
            np.subtract(key, np.int64(low), out=code, casting="unsafe")
        else:
            code *= span
            code += key
            if low:
                code -= low
        size *= span
    if size <= 4 * rows:  # Counting beats sorting.
        member: Ints = np.full(size, -1, np.int32 if rows < 1 << 31 else np.int64)
        member[code] = np.arange(rows, dtype=member.dtype)
        used = np.flatnonzero(member >= 0)
        if len(used) == size:
            return member.astype(np.int64), code
        representatives = member.take(used).astype(np.int64)
        member[used] = np.arange(len(used), dtype=member.dtype)
        code[:] = member.take(code)
        return representatives, code
    groups, size = _compact(code)
    member = np.empty(size, np.int64)
    member[groups] = np.arange(rows)
    return member, groups


def distinct_rows(*keys: Ints) -> tuple[list[tuple[int, ...]], Ints]:
    """Like `group`, but return each group's values of `keys` as a tuple, in place of a row."""
    members, groups = group(*keys)
    return list(zip(*(key[members].tolist() for key in keys), strict=True)), groups


def _compact(values: Ints) -> tuple[Ints, int]:
    """Return `values` renumbered from 0 in sorted order, and the number of distinct values."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    if 0 < len(changes) < len(values) // 4:  # Long stretches of one value, as in run ids.
        numbers, count = _compact(values[np.append(0, changes)])
        return np.repeat(numbers, np.diff(changes, prepend=0, append=len(values))), count
    del changes
    ordered = unique(values)
    return np.searchsorted(ordered, values), len(ordered)


def split(*keys: Ints) -> list[Ints]:
    """The rows of each group of equal `keys`, in order."""
    members, groups = group(*keys)
    small = groups.astype(np.uint16) if len(members) <= 1 << 16 else groups  # Radix sort.
    order = np.argsort(small, kind="stable")
    return np.split(order, np.cumsum(np.bincount(groups))[:-1]) if len(order) else []


def ranks(*keys: Ints) -> Ints:
    """How many earlier rows have the same `keys` as each row."""
    _, groups = group(*keys)
    rank = np.empty(len(groups), np.int64)
    rank[np.argsort(groups, kind="stable")] = expand(np.bincount(groups))[1]
    return rank


def total(groups: Ints, values: Floats | Ints | Bools, size: int) -> Floats:
    """The sum of `values` in each of `size` groups."""
    if is_constant(values) and not values[0]:  # Many figures are 0 throughout.
        return np.zeros(max(size, int(groups.max()) + 1))
    return np.bincount(groups, values, size).astype(np.float64, copy=False)


def earliest(groups: Ints, times: Ints, size: int) -> Ints:
    """The least of `times` in each of `size` groups. An empty group gets the largest integer."""
    least = np.full(size, np.iinfo(np.int64).max)
    np.minimum.at(least, groups, times)
    return least


def is_constant(column: NDArray[Any]) -> bool:
    """Whether the column is non-empty with all values equal. The first 64 are checked first."""
    if not len(column) or not column.strides[0]:
        return len(column) > 0
    return bool((column[:64] == column[0]).all() and (column == column[0]).all())


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Repeats row `i` `counts[i]` times. Returns each copy's row, and its number from 0."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]


class Numbering(dict[_Key, int]):
    """Gives each new key the next number. `all` leads back from the numbers to the keys."""

    def __init__(self) -> None:
        self.all: list[_Key] = []

    def __missing__(self, key: _Key) -> int:
        self[key] = len(self.all)
        self.all.append(key)
        return len(self.all) - 1


class Lookup:
    """A dict of integers that is applied to a whole column. A missing key gives -1."""

    def __init__(self, pairs: Mapping[int, int] | tuple[Ints, Ints]) -> None:
        if isinstance(pairs, Mapping):
            pairs = np.array(list(pairs), np.int64), np.array(list(pairs.values()), np.int64)
        keys, values = pairs
        self._keys: Ints | None = None
        self._low = int(keys.min()) - 1 if len(keys) else 0
        if 0 < self._low < 1024:
            self._low = 0  # This saves a subtraction.
        span = int(keys.max()) - self._low if len(keys) else 0
        if span <= 4 * len(keys) + 1024 and abs(self._low) < 1 << 62:
            self._values: Ints = np.full(span + 2, -1, np.int64)  # Unknown keys clip to an end.
            self._values[keys - self._low] = values
        else:
            order = np.argsort(keys, kind="stable")
            self._keys, self._values = keys[order], values[order]

    def __call__(self, keys: Ints) -> Ints:
        if self._keys is None:
            return self._values.take(keys - np.int64(self._low) if self._low else keys, mode="clip")
        at = np.searchsorted(self._keys, keys, side="right") - 1
        return np.where(self._keys[at] == keys, self._values[at], -1)


def unique(values: Ints) -> Ints:
    """Like `np.unique`, which is slower and imports all of `numpy.ma` at its first call."""
    ordered = np.sort(values)
    return np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])


def is_among(values: Ints, others: Ints | list[int]) -> Bools:
    """Like `np.isin`, but without importing `numpy.ma`."""
    known = np.sort(others)
    return np.searchsorted(known, values) < np.searchsorted(known, values, "right")


def distinct(numbers: Ints) -> Ints:
    """Return the distinct values, sorted. They must be small and not negative."""
    return np.flatnonzero(np.bincount(numbers))


def common(values: Sequence[_Key]) -> _Key | None:
    """Return the value if all `values` are equal, and otherwise None."""
    return values[0] if values and all(value == values[0] for value in values) else None


def lower_median(values: Floats | Ints) -> Floats:
    """Return the median along the first axis, taking the lower of two middle values."""
    return np.asarray(np.sort(values, axis=0)[(len(values) - 1) // 2])


def median(values: Sequence[float] | Floats | Ints) -> float:
    """Return the median. The versions in NumPy and `statistics` need slow imports."""
    ordered = sorted(values.tolist() if isinstance(values, np.ndarray) else values)
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
