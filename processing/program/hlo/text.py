"""An HLO instruction as one line in XLA's own notation, without what only the compiler needs."""

from collections.abc import Iterator, Sequence
from typing import Any

from nnxprof.processing.program.model import ConvolutionAxes, Op, WindowAxis

_LISTS = (
    "dimensions",
    "lhs_batch_dims",
    "lhs_contracting_dims",
    "rhs_batch_dims",
    "rhs_contracting_dims",
    "dynamic_slice_sizes",
    "slice_sizes",
    "fft_length",
)
_SCALARS = {
    "tuple_index": "index",
    "direction": "direction",
    "feature_group_count": "feature_group_count",
    "batch_group_count": "batch_group_count",
    "fft_type": "fft_type",
    "k": "k",
    "fusion_kind": "kind",
    "trip_count": "trip_count",
}
_LISTED = 8  # A loop's tuple can hold every weight of a model.


def instruction_text(op: Op) -> str:
    attributes = dict(op.attributes)  # Asking the lazy mapping for an absent key is slow.
    is_long = len(op.shapes) > _LISTED
    result = f"({_abridged(list(map(str, op.shapes)))})" if is_long else attributes["type"]
    head = f"%{op.name} = {result} {op.opcode}({_arguments(op)})"
    return ", ".join([head, *_attributes(op, attributes)])


def _arguments(op: Op) -> str:
    if op.opcode == "parameter":
        return str(op.attributes.get("parameter_number", ""))
    if op.opcode == "constant":
        value = op.attributes.get("value", "{...}")
        return f"{value:g}" if isinstance(value, float) else str(value).lower()
    names = [f"%{operand.name}" for operand in op.operands]
    return _abridged(names) if op.opcode == "tuple" else ", ".join(names)


def _abridged(items: list[str]) -> str:
    more = [f"... {len(items) - _LISTED} more"] if len(items) > _LISTED else []
    return ", ".join(items[:_LISTED] + more)


def _attributes(op: Op, attributes: dict[str, Any]) -> Iterator[str]:
    for name in _LISTS:
        if name in attributes:
            yield f"{name}={{{','.join(map(str, attributes[name]))}}}"
    for name in ("replica_groups", "source_target_pairs"):
        if name in attributes:
            groups = [f"{{{_abridged(list(map(str, ids)))}}}" for ids in attributes[name]]
            yield f"{name}={{{_abridged(groups)}}}".replace(", ", ",")
    if "slice" in attributes:
        yield f"slice={{[{'], ['.join(_triples(attributes['slice'], ':', usual=1))}]}}"
    if "padding" in attributes:
        yield f"padding={'x'.join(_triples(attributes['padding'], '_', usual=0))}"
    if attributes.get("window"):
        yield f"window={{{' '.join(_window(attributes['window']))}}}"
    if "convolution_axes" in attributes:
        yield f"dim_labels={_labels(attributes['convolution_axes'])}"
    for name, shown in _SCALARS.items():
        if name in attributes:
            yield f"{shown}={attributes[name]}"
    if "custom_call_target" in attributes:
        yield f'custom_call_target="{attributes["custom_call_target"]}"'
    if op.calls and not op.is_container:
        yield f"to_apply={op.calls[-1].root.opcode}"


def _triples(axes: Sequence[tuple[int, int, int]], separator: str, usual: int) -> list[str]:
    """The third number is left out if it is the usual one on every axis."""
    length = 2 if all(axis[2] == usual for axis in axes) else 3
    return [separator.join(map(str, axis[:length])) for axis in axes]


def _window(window: Sequence[WindowAxis]) -> Iterator[str]:
    yield f"size={'x'.join(str(axis.size) for axis in window)}"
    for name, values, usual in (
        ("stride", [str(axis.stride) for axis in window], "1"),
        ("pad", [f"{axis.low}_{axis.high}" for axis in window], "0_0"),
        ("lhs_dilate", [str(axis.lhs_dilation) for axis in window], "1"),
        ("rhs_dilate", [str(axis.rhs_dilation) for axis in window], "1"),
    ):
        if set(values) != {usual}:
            yield f"{name}={'x'.join(values)}"


def _labels(axes: ConvolutionAxes) -> str:
    def label(numbers: tuple[int, ...], letters: str) -> str:
        names = [*letters, *map(str, range(len(numbers) - 2))]
        return "".join(name for _, name in sorted(zip(numbers, names, strict=True)))

    return f"{label(axes.input, 'bf')}_{label(axes.kernel, 'oi')}->{label(axes.output, 'bf')}"
