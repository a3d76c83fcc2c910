"""How long a collective takes, from the links between the devices that it joins."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Place = tuple[int, ...]

_EFFICIENCY = 0.8  # Of a link's rate, between TPUs and between hosts.
# NCCL's efficiency by group size in an NVLink domain. A small group cannot keep every link busy.
_BY_GROUP_SIZE = ((2, 4, 8), (0.58, 0.69, 0.79))
_SWITCH_SUMS = 1.12  # From 8 GPUs on, an all-reduce is this much faster, as the switches sum.
_FIRST_CHANNELS = 110e9  # Bytes a second, until a send is large enough to get more channels.
_MORE_CHANNELS_S = 400e-6
_LAUNCH_S, _NCCL_LAUNCH_S = 5e-6, 13e-6
_OWN_KERNEL_BYTES = 256 << 10  # Up to this size XLA sums over NVLink in one step, without NCCL.
# The time to fill NCCL's pipeline, and the size that fills it. A sum doubles both.
_RAMP_S, _RAMP_BYTES = 22e-6, 8 << 20
_NEAR_HOP_S, _FAR_HOP_S = 1.2e-6, 5e-6  # Over NVLink or between TPUs, and over a network.
_SWITCH_SUM_S = 38e-6  # The latency of a sum in the switches, for any number of GPUs.
_TREE = 0.7  # A tree's rate over a ring's, about as NCCL's src/graph/tuning.cc has it.


class Switched(NamedTuple):
    """GPUs' links, in bytes a second for one GPU in one direction.

    A GPU's place is its NVLink domain and its number there.
    """

    inside: float  # Over NVLink, or else over PCIe.
    network: float  # To another domain.
    domain: int  # How many GPUs those links join.
    nvlinks: int = 18  # Per GPU. With NVLink, XLA runs small collectives in its own kernels.
    efficiency: float = 1.0  # How much of `inside` NCCL reaches, against a Hopper.
    switch_sums: bool = True  # Whether the switches can sum, as NVLink's can from Hopper on.


class Torus(NamedTuple):
    """A TPU slice's links. A device's place is its chip's coordinates."""

    link: float  # Bytes a second to one neighbour.
    extents: tuple[int, ...]
    wraps: tuple[bool, ...]  # Whether each axis is a ring.
    devices_per_chip: int


class Route(NamedTuple):
    bytes_per_s: float  # What each device sends, once it is under way.
    latency_s: float


class LinkTimes:
    def __init__(self, links: Switched | Torus, places: Sequence[Place]) -> None:
        """`places` has the place of each of the program's devices."""
        self._links, self.places = links, places

    def seconds(self, groups: Sequence[Sequence[int]], kind: str, size_bytes: int) -> float:
        """Return the time of the slowest group. A group lists the program's devices by number."""
        places = ([self.places[x] for x in group] for group in groups)
        return max(self.seconds_in(group, kind, size_bytes) for group in places)

    def seconds_in(self, group: list[Place], kind: str, size_bytes: int) -> float:
        """`size_bytes` is the larger of one device's operands and its results."""
        rate, latency = self.route(kind, group)
        sent = size_bytes * (sent_per_byte(kind, len(group)) or 0)
        seconds = sent / rate
        if isinstance(self._links, Torus):
            return _LAUNCH_S + latency + seconds
        domains, is_sum = len({place[0] for place in group}), kind == "all-reduce"
        is_in_a_host = domains == 1 and len(group) <= 8 and self._links.nvlinks
        if is_sum and is_in_a_host and size_bytes <= _OWN_KERNEL_BYTES:
            return _LAUNCH_S + _NEAR_HOP_S + seconds * len(group) / 2  # Each GPU reads all others.
        if kind == "collective-permute":
            seconds = min(max(sent / _FIRST_CHANNELS, seconds), seconds + _MORE_CHANNELS_S)
        seconds += latency
        if is_sum and domains > 1:  # NCCL takes a tree where that is faster than its ring.
            up_s = _NEAR_HOP_S * (len(group) / domains - 1) + _FAR_HOP_S * math.log2(domains)
            seconds = min(seconds, 2 * up_s + sent / rate / _TREE)
        return _NCCL_LAUNCH_S + _RAMP_S * min(size_bytes / _RAMP_BYTES, 1 + is_sum) + seconds

    def route(self, kind: str, group: list[Place]) -> Route:
        if isinstance(self._links, Switched):
            return _through_switches(self._links, kind, group)
        rate, latency = _across_torus(self._links, kind, group)
        return Route(rate * _EFFICIENCY, latency)


def sent_per_byte(kind: str, group_size: int | None) -> float | None:
    """Return the bytes sent for each byte: all but a device's own part, twice in an all-reduce."""
    if kind in ("collective-permute", "collective-broadcast"):
        return 1.0
    return (1 - 1 / group_size) * (2 if kind == "all-reduce" else 1) if group_size else None


def _through_switches(links: Switched, kind: str, group: list[Place]) -> Route:
    domains = Counter(place[0] for place in group)
    near, size = min(domains.values()), len(group)
    inside = links.inside * links.efficiency * float(np.interp(size, *_BY_GROUP_SIZE))
    network = links.network * _EFFICIENCY
    if kind == "all-to-all":  # What goes to other domains leaves through each GPU's own port.
        if near == size:
            return Route(inside, _NEAR_HOP_S * size / 2)
        return Route(min(inside, network * (size - 1) / (size - near)), _FAR_HOP_S)
    # NCCL runs a ring through the port of each of the group's GPUs in a domain, twice for a sum.
    latency = _NEAR_HOP_S * (size - len(domains)) + _FAR_HOP_S * (len(domains) - 1)
    latency *= 2 if kind == "all-reduce" else 1
    if near < size:
        return Route(min(inside, network * near), latency)
    if kind == "all-reduce" and size >= 8 and links.switch_sums:
        return Route(inside * _SWITCH_SUMS, min(latency, _SWITCH_SUM_S))
    return Route(inside, latency)


def _across_torus(links: Torus, kind: str, group: list[Place]) -> Route:
    rates, lengths, hops = [], [], 0
    for axis, (extent, wraps) in enumerate(zip(links.extents, links.wraps, strict=True)):
        along = sorted({place[axis] for place in group})
        if len(along) > 1:
            # Groups whose members are some chips apart take turns on the links between them.
            stride = along[1] - along[0]
            if wraps and len(along) == 2:
                stride = min(stride, extent - stride)
            is_ring = wraps and len(along) * stride == extent
            rates.append(
                links.link * (2 if is_ring and kind != "collective-permute" else 1) / stride
            )
            lengths.append(len(along))
            hops += (len(along) - 1) * stride
    if not rates:  # Two halves of one chip.
        return Route(math.inf, _NEAR_HOP_S)
    # A chip's devices share its links, unless they are in one group.
    sharing = links.devices_per_chip * len(set(group)) / len(group)
    if kind == "all-to-all":  # A quarter of all bytes cross the middle of the longest axis.
        rate = min(each * min(4 / length, 1) for each, length in zip(rates, lengths, strict=True))
        return Route(rate / links.devices_per_chip, _NEAR_HOP_S * hops)
    return Route(
        (min(rates) if kind == "collective-permute" else sum(rates)) / sharing, _NEAR_HOP_S * hops
    )
