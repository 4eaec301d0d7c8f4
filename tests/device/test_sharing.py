"""Networks share each queue's buffers."""

import threading
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import clpool
from clpool.device import load_check
from clpool.device.loader import Loader
from clpool.device.messages import Load
from clpool.device.report import standard_networks
from clpool.device.sharing import FairLock, SharedBuffers
from clpool.network.accuracy import TOLERANCE, worst_error
from tests.pool.helpers import wait_until
from tests.runtimes import Target, runtime_for


@dataclass(eq=False)
class Block:
    size: int
    live: list

    def __post_init__(self):
        if self.size == 13:
            raise MemoryError
        self.live.append(self)

    def release(self):
        self.live.remove(self)


def test_a_buffer_is_allocated_only_where_none_fits_and_goes_with_its_last_user():
    live = []
    shared = SharedBuffers()
    take = partial(shared.take, allocate=lambda size: Block(size, live))
    first = take([10, 100, 50])
    assert take([10, 100, 50]) == first
    shared.give_back(first)
    second = take([40, 40, 40])
    assert [block.size for block in second] == [50, 100, 40]
    with pytest.raises(MemoryError):
        take([500, 100, 50, 40, 13])
    shared.give_back(first)
    assert set(live) == set(second)
    shared.give_back(second)
    assert not live


def test_a_busy_queue_cannot_keep_its_lock_from_a_waiter():
    lock = FairLock()
    lock.acquire()
    (waiter := threading.Thread(target=lock.acquire)).start()
    wait_until(lock._turnstile.locked)
    lock.release()
    assert not lock.acquire(wait=False)
    waiter.join()


@pytest.mark.parametrize(("device", "precision"), [("pocl", "fp32"), ("gpu", "fp16"), ("gpu", "fp32")])
def test_networks_take_turns_on_the_same_buffers_whatever_is_left_there(device, precision):
    import pyopencl as cl

    runtime = runtime_for(Target(device))
    loader = Loader(runtime, MemoryError, 2, None)
    wide = clpool.load("builtin:go5-1x24")
    networks = [wide, wide.with_weights({name: x * 0.9 for name, x in wide.weights.items()})]
    networks.append(
        standard_networks()["bottleneck and attention"] if device == "gpu" else clpool.load("builtin:go3-1x8")
    )
    for key, network in enumerate(networks):
        loader.load(Load(key, precision, 4, "auto"), network)
    first, second, _ = instances = list(loader.instances.values())
    assert [x._buffers for x in first.executors] == [x._buffers for x in second.executors]
    assert not set(first.executors[0]._buffers) & set(second.executors[1]._buffers)
    assert first.stagings[1]._memory.obj is second.stagings[1]._memory.obj
    for key, instance in enumerate(instances):
        executor, inputs = instance.executors[0], instance.network.sample_inputs(3)
        for buffer in executor._buffers:  # NaN in every type
            cl.enqueue_fill_buffer(executor._queue, buffer, np.uint8(255), 0, buffer.size)
        actual = load_check.run(executor, instance.network, inputs)
        assert worst_error(actual, instance.network.reference(inputs), precision)[0] <= TOLERANCE[precision]
        assert instance.self_test() is None
        loader.unload(key)
    assert not runtime.queue(0).buffers._users
