"""Graphs at the edges of what the compiler's steps and launches can hold."""

import numpy as np
import pytest

from clpool.network import layers
from clpool.network.movement import Gather
from clpool.network.reductions import Attention
from tests.compiler.test_plans import CPU, HOPPER, launches, plan_of
from tests.kernels.cases import sheet
from tests.kernels.test_operators import check
from tests.runtimes import Target


def deep_inner_product(s):
    """288 channels are 18 slices, which are packed as 20, and read 6 at a time from local memory."""
    x = s.conv(s.input(3, 8, 8), 96)
    for _ in range(4):
        x = s.conv(x, 96)
    s["y"] = s.conv(layers.concat([x, s.conv(x, 96), s.conv(x, 96)]), 64, (1, 1))


def unconnected_steps(s):
    x = s.input(2, 20, 16)
    s["mixed"], s["copy"] = Attention(0.25)(x, x, x), x


def choice_by_a_result(s):
    y = s.conv(s.input(3, 4, 4), 16)
    pair = layers.concat([s.input(1), s.input(1)])
    s["y"] = layers.add(y, Gather(0)(pair, layers.cast(layers.apply("less", y, 0), np.int32)))


def wide_concat(s, parts=600):
    x = s.input(8)
    s["y"] = layers.concat([s.dense(x, 2) for _ in range(parts)])


def tree_of_sums(s, parts=256):
    x = s.input(8)
    terms = [s.dense(x, 2) for _ in range(parts)]
    while len(terms) > 1:
        terms = list(map(layers.add, terms[::2], terms[1::2]))
    s["y"] = terms[0]


def integer_tower(s, layers_deep=80):
    x = s.input(4, 4, dtype=np.int32)
    for layer in range(layers_deep):
        x = layers.apply("fmod", layers.add(x, layers.reduce("sum", x, [layer % 2], keep=True)), 7)
    s["y"] = x


def test_a_deep_inner_product_can_read_from_local_memory():
    (launch,) = launches(sheet(deep_inner_product).network(), HOPPER, 256)
    assert "conv1x1 288>64" in launch.label


def test_a_persistent_kernel_that_hands_nothing_on_asks_for_no_empty_buffer():
    plan = plan_of(sheet(unconnected_steps).network(), HOPPER, 1)
    assert [launch.counter_bytes > 0 for launch in plan.schedules[0].launches] == [True]
    assert min(plan.buffer_bytes) > 0


@pytest.mark.parametrize(("fill", "limit"), [(deep_inner_product, 256), (unconnected_steps, 1)])
def test_unusual_graphs_on_tensor_cores(fill, limit):
    check(sheet(fill), Target("gpu", "nvidia"), "fp16", rows=min(3, limit), limit=limit)


def test_a_result_can_choose_among_the_parts_of_a_concat():
    check(sheet(choice_by_a_result), Target("intel", "cpu"), "fp32")


@pytest.mark.parametrize("fill", [wide_concat, tree_of_sums, integer_tower])
def test_no_launch_takes_more_arguments_than_opencl_promises(fill):
    assert max(len(launch.buffers) for launch in launches(sheet(fill).network(), CPU, 4)) < 120


@pytest.mark.parametrize(("fill", "size"), [(wide_concat, 33), (tree_of_sums, 64), (integer_tower, 30)])
def test_what_is_split_for_its_width_computes_the_same(fill, size):
    check(sheet(fill, size), Target("intel", "cpu"), "fp32")
