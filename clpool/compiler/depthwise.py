"""The geometry of kernels/portable/depthwise.cl, where a work-item computes a run of neighbouring points."""

from clpool.compiler.ops import Geometry, ceil_div
from clpool.compiler.symbols import Node, variable

MAX_SPAN = 9
"""The widest window, and the longest stride: a work-item holds one line of its windows in registers."""

_RUNS = 5, 4, 2, 1


def runs(across: int) -> list[int]:
    """Lengths of run, longest first. Each is shortened as far as it can be without needing more work-items."""
    return list(dict.fromkeys(ceil_div(across, ceil_div(across, run)) for run in _RUNS))


def line(geometry: Geometry, run: int, channels: int) -> list[Node]:
    """The elements that row `down` of the windows covers, for the run that starts at (`y`, `x`)."""
    window, (height, width) = geometry.window, geometry.places
    row = variable("y", height) * window.stride[0] + variable("down", window.size[0]) * window.dilation[0]
    first = variable("x", width - run + 1) * window.stride[1] - window.before[1]
    steps = range((run - 1) * window.stride[1] + window.span(1))
    return [geometry.element(row - window.before[0], first + step, variable("n", channels)) for step in steps]


def sizes(geometry: Geometry) -> dict[str, int]:
    """What the kernel needs to know of the result and of the window."""
    window, (height, width) = geometry.window, geometry.places
    taps = {"TAPS_DOWN": window.size[0], "TAPS_ACROSS": window.size[1]}
    return {"HEIGHT": height, "WIDTH": width, "STRIDE": window.stride[1], "DILATION": window.dilation[1], **taps}
