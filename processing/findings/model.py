"""What can be found. These hold the evidence; `report/findings.py` puts it into words.

`at_stake_ms` is the most that a cure would save, for one step on one device.
"""

from typing import Literal, NamedTuple

HostWork = Literal["nnx-traversal", "input-pipeline", "blocking-read", "dispatch"]


class HostWait(NamedTuple):
    """The device has nothing to run while the host does `work`."""

    at_stake_ms: float
    work: HostWork
    step_ms: float
    idle_ms: float  # For all causes.
    host: str | None  # If there are several.
    calls: float  # Programs launched in a step.
    put_ms: float  # The part of `at_stake_ms` in which the host copies to the device.
    is_marked: bool  # Whether the capture marks NNX's calls, so that other work is not theirs.


class Recompilation(NamedTuple):
    at_stake_ms: float
    function: str
    times: int
    total_ms: float


class SlowSibling(NamedTuple):
    at_stake_ms: float
    path: str
    ms: float
    usual_ms: float
    siblings: int
    flops_ratio: float | None  # If it runs more than they do.
    inner_path: str | None  # The descendant that holds most of the excess.


class LargeShare(NamedTuple):
    at_stake_ms: float
    of: Literal["recompute", "collectives", "transfers"]
    share: float  # Of the busy time.
    path: str | None  # The deepest row that holds most of it.


class Laggard(NamedTuple):
    at_stake_ms: float
    unit: Literal["device", "host"]
    name: str
    ms: float  # Of its own work, without collectives.
    usual_ms: float
    path: str | None  # The deepest row that holds most of the excess.


Problem = HostWait | Recompilation | SlowSibling | LargeShare | Laggard
