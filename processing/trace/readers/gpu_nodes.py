"""Links the kernels of a CUDA graph to their instructions by their node ids.

XLA makes a graph of N commands, one for each of N consecutive instructions. A kernel whose node is
numbered under N is the command at that position. A library call or a copy of a slice is a child
graph instead: it leaves a gap at its position, and its kernels are numbered from N up, in order.

    position   0        1        2        3
    command    fusion   cuBLAS   slice    fusion
    nodes      0        4, 5     6        3

Nobody documents this, so a link counts only where the kernel's name confirms it. The ids do not say
at which instruction a graph begins. That comes from the alignment in `gpu_graphs`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

from nnxprof.processing.program.model import Op
from nnxprof.processing.trace.readers import gpu_kernels as kernels
from nnxprof.processing.trace.readers.gpu_schedule import Schedule

_LEAST_CONFIRMED = 0.5  # If names confirm fewer of a graph's kernels, its ids are not trusted.


class Node(NamedTuple):
    graph: str  # Its label, such as "command_buffer_9".
    number: int
    commands: int  # The number of commands in the graph.


class GraphKernel(NamedTuple):
    name: str
    node: Node
    guess: Op | None  # The instruction that the alignment chose.


def launches_of(nodes: Sequence[Node | None]) -> Iterator[list[int]]:
    """The rows of each launch of a graph, given a run's nodes in order of time."""
    seen = Counter[Node]()
    rows: dict[tuple[str, int], list[int]] = defaultdict(list)
    for row, node in enumerate(nodes):
        if node:
            rows[node.graph, seen[node]].append(row)
            seen[node] += 1
    yield from rows.values()


def link(schedule: Schedule, launch: Sequence[GraphKernel]) -> dict[int, Op]:
    """The instruction of each row that can be linked, for one launch in order of time."""
    own = {x.node.number: row for row, x in enumerate(launch) if x.node.number < x.node.commands}
    slots = _slots_of_commands(schedule, launch, own)
    linked = {
        row: slots[position]
        for position, row in own.items()
        if position in slots and schedule.may_launch(slots[position], launch[row].name)
    }
    if len(linked) < _LEAST_CONFIRMED * len(own):
        return {}
    gaps = {position: slot for position, slot in slots.items() if position not in own}
    linked |= _copies(schedule, launch, gaps) | _library_calls(schedule, launch, gaps)
    return {row: op for row, slot in linked.items() if (op := schedule.slots[slot].op)}


def _slots_of_commands(
    schedule: Schedule, launch: Sequence[GraphKernel], own: dict[int, int]
) -> dict[int, int]:
    """Map positions to slots. An op with no command, or several (a sort), shifts the rest."""
    shifts = {
        position: schedule.slot_of[kernel.guess] - position
        for position, row in sorted(own.items())
        if (kernel := launch[row]).guess in schedule.slot_of
        and schedule.may_launch(schedule.slot_of[kernel.guess], kernel.name)
    }
    votes = Counter(shifts.values())
    agreed = [position for position, shift in shifts.items() if votes[shift] >= min(len(own), 2)]
    stretches = [(shift, list(group)) for shift, group in groupby(agreed, shifts.__getitem__)]
    slots: dict[int, int] = {}
    for number, (shift, positions) in enumerate(stretches):
        start = positions[0] if number else 0
        end = positions[-1] + 1 if number + 1 < len(stretches) else launch[0].node.commands
        inside = range(max(start, -shift), min(end, len(schedule.slots) - shift))
        slots |= {position: position + shift for position in inside}
    return slots


def _copies(
    schedule: Schedule, launch: Sequence[GraphKernel], gaps: dict[int, int]
) -> dict[int, int]:
    """Link the copies by node number. They run in any order, but each is exactly one kernel."""
    rows = [row for row, x in enumerate(launch) if _is_child(x) and kernels.is_copy(x.name)]
    rows.sort(key=lambda row: launch[row].node.number)
    slots = [slot for slot in gaps.values() if schedule.may_copy(slot)]
    return dict(zip(rows, slots, strict=True)) if len(rows) == len(slots) else {}


def _library_calls(
    schedule: Schedule, launch: Sequence[GraphKernel], gaps: dict[int, int]
) -> dict[int, int]:
    """Link library kernels to the gap after the last command that had a node of its own."""
    after: dict[int, list[int]] = defaultdict(list)
    position = -1
    for row, kernel in enumerate(launch):
        if not _is_child(kernel):
            position = max(position, kernel.node.number)
        elif not kernels.is_copy(kernel.name):
            after[position].append(row)
    linked: dict[int, int] = {}
    for position, rows in after.items():
        following = takewhile(gaps.__contains__, range(position + 1, launch[0].node.commands))
        slots = [gaps[x] for x in following if not schedule.may_copy(gaps[x])]
        found = _divided(schedule, {row: launch[row] for row in rows}, slots)
        if all(schedule.may_launch(slot, launch[row].name) for row, slot in found.items()):
            linked |= found
    return linked


def _divided(schedule: Schedule, ran: dict[int, GraphKernel], slots: list[int]) -> dict[int, int]:
    """Divide kernels among consecutive calls as guessed, if each call gets one main kernel."""
    if len(slots) == 1:
        return dict.fromkeys(ran, slots[0])
    guessed = {row: schedule.slot_of.get(x.guess, -1) if x.guess else -1 for row, x in ran.items()}
    mains = [guessed[row] for row, x in ran.items() if kernels.is_main_kernel(x.name)]
    return guessed if mains == slots and set(guessed.values()) == set(slots) else {}


def _is_child(kernel: GraphKernel) -> bool:
    return kernel.node.number >= kernel.node.commands
