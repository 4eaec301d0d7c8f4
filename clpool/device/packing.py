"""Fills a device buffer with a plan's constants."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl

from clpool.compiler.plan import Constant
from clpool.ipc import system
from clpool.network.graph import Tensor, static_value

_MOST_THREADS = 4  # each holds a few copies of one layer's weights


def pack_on_host(
    queue: cl.CommandQueue, buffer: cl.Buffer, constants: Sequence[Constant], tensors: Sequence[Tensor]
) -> None:
    def pack(constant: Constant) -> None:
        weights = constant.contents
        with np.errstate(all="ignore"):  # a weight too large for fp16 shows in the accuracy check
            array = np.ascontiguousarray(weights.pack(static_value(tensors[weights.source])), constant.dtype)
        cl.enqueue_copy(queue, buffer, array, dst_offset=constant.offset)

    with ThreadPoolExecutor(min(_MOST_THREADS, system.usable_cores()), "clpool-pack") as threads:
        list(threads.map(pack, constants))
