"""Where the code-blocks lie (B.5 to B.7) and the packets' order (B.12), as the kernels' tables.

An image's coefficients are three planes. In each, a resolution fills the top left corner: the next
lower one, with HL to its right, LH below it and HH beyond both. layout.h names the tables' columns.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from wsiprof.engine.kernels.jpeg2000.header import Header

_ORDERS = ("lrcyx", "rlcyx", "ryxcl", "yxcrl", "cyxrl")
# By orientation: whether it is high-pass across, and down.
_HIGH = ((0, 0), (1, 0), (0, 1), (1, 1))


class Region(NamedTuple):
    """Of an image's coefficients. Its first is number `start`, and its rows are `stride` apart."""

    start: int
    stride: int
    width: int
    height: int


class Layout:
    """`samples`, `nodes`, `columns` and `digits` count what one image needs of each buffer."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self.code_blocks: list[tuple[int, ...]] = []
        self.groups: list[tuple[int, ...]] = []
        #: For each resolution, from the lowest, the three components' regions.
        self.resolutions: list[list[Region]] = [[] for _ in header.precincts]
        self._packets: list[tuple[list[int], tuple[int, int, int]]] = []
        self.samples = self.nodes = self.columns = self.digits = 0
        for component in range(3):
            self._add_component(component)
        self.packets = [packet for _, packet in sorted(self._packets)]

    def _add_component(self, component: int) -> None:
        header = self._header
        steps = header.sampling if component else (1, 1)
        width, height = (-(-side // step) for side, step in zip(header.size, steps, strict=True))
        for resolution, (across, down) in enumerate(header.precincts):
            scale = 1 << len(header.precincts) - 1 - resolution
            region = Region(self.samples, width, -(-width // scale), -(-height // scale))
            self.resolutions[resolution].append(region)
            for y, x in product(
                range(0, region.height, 1 << down), range(0, region.width, 1 << across)
            ):
                first = len(self.groups)
                for orientation in (1, 2, 3) if resolution else (0,):
                    self._add_group(component, resolution, orientation, x, y)
                place = {"r": resolution, "c": component}
                place |= {"x": x * scale * steps[0], "y": y * scale * steps[1]}
                for layer in range(header.layers):
                    key = [place.get(letter, layer) for letter in _ORDERS[header.order]]
                    self._packets.append((key, (layer, first, len(self.groups))))
        self.samples += width * height

    def _add_group(self, component: int, resolution: int, orientation: int, x: int, y: int) -> None:
        """The code-blocks that one subband has in the precinct at `x` and `y` of its resolution."""
        header, region = self._header, self.resolutions[resolution][component]
        halved = int(resolution > 0)
        sides = region.width, region.height
        axes = (x, y), sides, _HIGH[orientation], header.precincts[resolution], header.code_block
        columns, rows = (_cuts(*axis, halved) for axis in zip(*axes, strict=True))
        if not (columns and rows):
            return
        planes, step = header.bands[component][3 * (resolution - halved) + orientation]
        step_bits = int(np.float32(step).view(np.int32))
        levels = (max(len(columns), len(rows)) - 1).bit_length()
        nodes = sum(-(-len(columns) >> n) * -(-len(rows) >> n) for n in range(levels + 1))
        self.groups.append(
            (len(self.code_blocks), len(columns), len(rows), levels, self.nodes, nodes)
        )
        self.nodes += 2 * nodes
        for (top, height), (left, width) in product(rows, columns):
            place = Region(region.start + top * region.stride + left, region.stride, width, height)
            self.code_blocks.append(
                (*place, orientation, planes, step_bits, self.columns, self.digits)
            )
            self.columns += (count := width * -(-height // 4))
            self.digits += count * planes


def _cuts(
    at: int, side: int, high: int, precinct: int, block: int, halved: int
) -> list[tuple[int, int]]:
    """Along one axis: each code-block's start within its resolution's region, and its length."""
    lows = -(-side >> halved)
    first = at >> halved
    end = min(side - lows if high else lows, first + (1 << precinct - halved))
    step = 1 << min(block, precinct - halved)
    return [(high * lows + start, min(step, end - start)) for start in range(first, end, step)]
