"""How long a collective takes, from the links between the devices that it joins."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.by_module.communication import Exchange, bytes_by_owner
from nnxprof.processing.profile.communication import sent_per_byte
from nnxprof.processing.targets import Switched, Torus

Place = tuple[int, ...]

_EFFICIENCY = 0.8  # Of a link's rate, as NCCL's tests reach it on large messages.
_LAUNCH_S = 5e-6
_NEAR_HOP_S, _FAR_HOP_S = 1e-6, 5e-6  # Over NVLink or between TPUs, and over a network.


class Route(NamedTuple):
    bytes_per_s: float  # What each device can send.
    latency_s: float


class LinkTimes:
    def __init__(self, links: Switched | Torus, places: Sequence[Place]) -> None:
        """`places` has one for each of the program's devices."""
        self._links, self._places = links, places

    def seconds(self, exchange: Exchange, attributor: OpAttributor) -> float:
        attributes, kind = exchange.core.attributes, exchange.kind
        if pairs := attributes.get("source_target_pairs"):
            groups, size = pairs, 2
        else:
            groups = (attributes.get("replica_groups") or [range(len(self._places))])[:1]
            size = len(groups[0])
        sent = bytes_by_owner(exchange.core, attributor, size).total() * (
            sent_per_byte(kind, size) or 0
        )
        routes = {self.route(kind, [self._places[x] for x in group]) for group in groups}
        return _LAUNCH_S + max(sent / (rate * _EFFICIENCY) + latency for rate, latency in routes)

    def route(self, kind: str, group: list[Place]) -> Route:
        if isinstance(self._links, Switched):
            return _through_switches(self._links, kind, group)
        return _across_torus(self._links, kind, group)


def _through_switches(links: Switched, kind: str, group: list[Place]) -> Route:
    domains = Counter(place[0] for place in group)
    near, size = min(domains.values()), len(group)
    if len(domains) == 1:
        return Route(links.nvlink, _NEAR_HOP_S * (size - 1))
    if kind == "all-to-all":  # What goes to other domains leaves through each GPU's own port.
        return Route(min(links.nvlink, links.network * (size - 1) / (size - near)), _FAR_HOP_S)
    # NCCL runs a ring through the port of each of the group's GPUs in a domain.
    latency = _NEAR_HOP_S * (size - len(domains)) + _FAR_HOP_S * (len(domains) - 1)
    return Route(min(links.nvlink, links.network * near), latency)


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
