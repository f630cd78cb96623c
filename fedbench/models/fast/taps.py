"""Which taps of a convolution's kernel read which pixels, for one input size.

A tap is one (row, column) position of the kernel. It is *live* if some output reads a real
pixel through it, and *dead* if it only ever meets padding.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product


@dataclass(frozen=True)
class Axis:
    """A convolution along one spatial axis."""

    size: int
    kernel: int
    stride: int
    padding: int

    @property
    def outputs(self) -> int:
        """The length of the output."""
        return (self.size + 2 * self.padding - self.kernel) // self.stride + 1

    def reads(self, tap: int) -> list[tuple[int, int]]:
        """Return the (output, input) positions that `tap` joins, padding left out."""
        pairs = ((out, out * self.stride + tap - self.padding) for out in range(self.outputs))
        return [(out, pixel) for out, pixel in pairs if 0 <= pixel < self.size]

    @cached_property
    def live(self) -> range:
        """The shortest run of taps that holds all the live ones."""
        taps = [tap for tap in range(self.kernel) if self.reads(tap)] or [0]
        return range(taps[0], taps[-1] + 1)

    @property
    def live_padding(self) -> tuple[int, int]:
        """The padding before and after the input that suits a kernel cut down to `live`."""
        before = self.padding - self.live.start
        return before, (self.outputs - 1) * self.stride + len(self.live) - self.size - before


@dataclass(frozen=True)
class Taps:
    """A convolution along both axes."""

    rows: Axis
    columns: Axis

    @cached_property
    def positions(self) -> int:
        """The size of the output map."""
        return self.rows.outputs * self.columns.outputs

    @cached_property
    def has_dead(self) -> bool:
        """Whether the kernel can be cut down."""
        return any(len(axis.live) < axis.kernel for axis in (self.rows, self.columns))

    @property
    def window(self) -> tuple[slice, ...]:
        """The index of the live taps in a kernel [out, in, rows, columns]."""
        spans = (slice(axis.live.start, axis.live.stop) for axis in (self.rows, self.columns))
        return (slice(None), slice(None), *spans)

    def reads(self, *, whole: bool = False) -> list[list[tuple[int, int]]]:
        """Return the (output, input) flat positions that each tap joins: of the window, or all."""
        spans = (range(axis.kernel) if whole else axis.live for axis in (self.rows, self.columns))
        return [
            [
                (out_y * self.columns.outputs + out_x, y * self.columns.size + x)
                for (out_y, y), (out_x, x) in product(self.rows.reads(r), self.columns.reads(c))
            ]
            for r, c in product(*spans)
        ]
