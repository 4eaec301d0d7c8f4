"""Caches, limits and builder processes, on real OpenCL runtimes."""

import copy
import dataclasses
import itertools
import math
import os
import types

import numpy as np
import pytest

import clpool
from clpool.device import disk, load_check
from tests.runtimes import Target, assert_close, runtime_for

pytestmark = pytest.mark.filterwarnings("ignore:Non-empty compiler output")

RNG = np.random.default_rng(0)
NUMBER = "kernel void run(global int *x) {{ x[0] = {}; }}"


def tower(layers=4, width=32):
    builder = clpool.Builder((width,), "x")
    for _ in range(layers):
        builder.dense(RNG.normal(size=(width, width)) / width**0.5, RNG.normal(size=width)).activation("tanh")
    return builder.output("y").build()


@pytest.fixture
def runtime():
    return runtime_for(Target("intel"))


@pytest.fixture
def new_programs(runtime, monkeypatch, tmp_path):
    from clpool.device.programs import Programs

    monkeypatch.setenv("CLPOOL_CACHE", str(tmp_path))
    return lambda: Programs(runtime.context, runtime.device)


def assert_right(loaded, net, rows):
    inputs = {"x": RNG.normal(size=(rows, *net.inputs["x"].shape)).astype(np.float32)}
    assert_close(load_check.run(loaded.executor(), net, inputs), net.reference(inputs))


def test_a_binary_does_not_outlive_the_options_that_it_was_built_with(new_programs, monkeypatch):
    source = NUMBER.format(1)
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-fast-relaxed-math")
    new_programs().build(source)
    assert new_programs().restore(source)
    monkeypatch.delenv("PYOPENCL_BUILD_OPTIONS")
    assert not new_programs().restore(source)


def test_the_binaries_used_longest_ago_are_pruned(new_programs, monkeypatch, tmp_path):
    used, unused, new = map(NUMBER.format, (1, 2, 3))
    for source in (used, unused):
        new_programs().build(source)
    for path in (tmp_path / "programs").iterdir():
        os.utime(path, (1, 1))
    monkeypatch.setattr("clpool.device.programs.CACHE_BYTES", 2.5 * path.stat().st_size)
    assert new_programs().restore(used)
    new_programs().build(new)
    assert [new_programs().restore(source) for source in (used, unused, new)] == [True, False, True]


def test_a_claimed_folder_is_empty_and_no_one_elses(tmp_path):
    for number in "012":
        (tmp_path / f"{number}.lock").touch()
        (tmp_path / number).mkdir()
        (tmp_path / number / "damaged.so").touch()
    first = disk.claim_folder(tmp_path)
    assert not list(tmp_path.rglob("*.so"))
    (first / "live.so").touch()
    assert disk.claim_folder(tmp_path) != first
    assert (first / "live.so").exists()


def test_builder_processes_hand_back_programs_and_build_errors(runtime, new_programs):
    from clpool.device.compile_workers import Builders

    programs = new_programs()
    programs.build = None  # nothing may be compiled in this process
    builders, sources = Builders(programs, runtime.device), [NUMBER.format(n) for n in range(3)]
    assert builders.seconds(sources) > 0
    builders.wait(builders.submit(sources, urgent=False))
    assert builders.seconds(sources) == 0
    assert [programs[source].kernel_names for source in sources] == ["run"] * 3
    with pytest.raises(clpool.DeviceError, match="undeclared"):
        builders.wait(builders.submit([NUMBER.format("missing")], urgent=False))


def test_schedules_are_built_in_order_of_need_and_share_their_weights(runtime, new_programs, monkeypatch):
    from clpool.compiler.targets.portable.target import Portable
    from clpool.device.compile_workers import Builders

    class Watcher:
        def __init__(self):
            self.demand, self.loads = {1: 3, 3: 2}, []

        def schedule_built(self):
            self.loads.append(variant.load(16, partly=True))

    monkeypatch.setattr(Portable, "batch_limits", lambda *_: [1, 4, 16])
    monkeypatch.setattr("clpool.compiler.compile.kernel_source", tagged_sources())
    monkeypatch.setattr(Builders, "_start", lambda *_: None)  # so this process builds them, one after another
    device, watcher = copy.copy(runtime), Watcher()
    device.caps, device.programs = dataclasses.replace(runtime.caps, is_cpu=False), new_programs()
    device.builders = Builders(device.programs, runtime.device)
    device.builders.ample = False
    net = clpool.Builder((8,), "x").add(np.arange(8.0)).output("y").build()
    variant = device.variants(net._graph, "fp32", "portable")[0]
    variant.build(16, watcher)
    first, second = watcher.loads
    assert (first.batch_sizes, second.batch_sizes) == ([range(2, 5)], [range(1, 2), range(2, 5)])
    assert first.weights is second.weights is variant.load(16).weights
    first.close()
    assert_right(second, net, 4)


def test_binaries_that_the_driver_must_compile_again_go_to_the_builders(runtime, new_programs, monkeypatch):
    import pyopencl as cl

    from clpool.device import compile_workers

    sources, asked, ask = [NUMBER.format(10**n) for n in range(3)], [], compile_workers._ask
    binaries = [new_programs().build(source) for source in sources]
    monkeypatch.setattr(compile_workers, "_ask", lambda child, source: asked.append(source) or ask(child, source))
    programs = new_programs()
    programs.build = None
    builders = compile_workers.Builders(programs, runtime.device)
    builders._most, clock = 1, itertools.count()
    monkeypatch.setattr("clpool.device.programs.time", types.SimpleNamespace(thread_time=lambda: next(clock)))
    monkeypatch.setattr("clpool.device.programs.cl", gpu_only := types.SimpleNamespace(**vars(cl)))
    gpu_only.device_type = types.SimpleNamespace(CPU=0)
    assert builders.seconds(sources) == builders.seconds(sources) > 0
    assert list(map(programs.is_ready, sources)) == [True, False, False]
    builders.wait(builders.submit(sources, urgent=False))
    assert (sorted(asked, key=len), builders.seconds(sources)) == (sources[1:], 0)
    assert list(map(programs.obtain, sources)) == binaries


def test_builders_start_ahead_only_on_a_device_that_was_never_opened(runtime, new_programs, monkeypatch):
    from clpool.device import compile_workers
    from clpool.device.runtime import Runtime

    started = []
    monkeypatch.setattr(compile_workers, "_AMPLE_PROCESSES", 0)
    monkeypatch.setattr(compile_workers.Builders, "_start", lambda _, count: started.append(count))
    for _ in range(2):
        Runtime(runtime.device)
    assert started == [6]


def tagged_sources():
    """Gives each schedule of a small network its own program."""
    from clpool.compiler.source import kernel_source

    return lambda kernel, *more: f"{kernel_source(kernel, *more)}// {kernel.context.batch}\n"


def test_a_builder_that_dies_fails_only_the_build_that_it_was_on(runtime, new_programs, monkeypatch):
    from clpool.device import compile_workers

    def ask(child, source, real=compile_workers._ask):
        if source == NUMBER.format(1):
            child.kill()
        return real(child, source)

    monkeypatch.setattr(compile_workers, "_ask", ask)
    programs = new_programs()
    programs.build = None
    builders = compile_workers.Builders(programs, runtime.device)
    builders._most = 1
    fatal, sound = (builders.submit([NUMBER.format(n)], urgent=False) for n in (1, 2))
    with pytest.raises(clpool.DeviceError, match="compiler failed"):
        builders.wait(fatal)
    builders.wait(sound)
    assert programs.is_ready(NUMBER.format(2))


@pytest.mark.parametrize("variant", [1, 3])
def test_weights_may_pass_the_largest_allocation(runtime, monkeypatch, variant):
    from clpool.device import weights

    net = tower()
    layout = weights.WeightLayout
    monkeypatch.setattr(weights, "WeightLayout", lambda plan, _: layout(plan, 10_000))
    loaded = runtime.variants(net._graph, "fp32", "auto")[variant].load(4)
    assert [buffer.size <= 10_000 for buffer in loaded.weights.buffers] == [True, True]
    assert_right(loaded, net, 3)
    with pytest.raises(clpool.DeviceError, match=r"weights of .* take 4,224 bytes, .* 1,000 in one buffer"):
        layout(loaded.plan, 1000)


def test_a_failed_upload_gives_no_executor_and_keeps_no_memory(runtime, monkeypatch):
    import pyopencl as cl

    from clpool.device import executor, weights

    def refuse(*_):
        raise cl.MemoryError(cl._cl._ErrorRecord("clEnqueueWriteBuffer", cl.status_code.OUT_OF_RESOURCES, ""))

    monkeypatch.setattr(weights, "pack_on_host", refuse)
    loaded = runtime.load(tower()._graph, max_batch=8)
    with pytest.raises(executor.OutOfMemory, match="the weights"):
        loaded.executor(99)
    buffers = loaded.weights.buffers
    loaded.close()
    assert not buffers
    assert not runtime.queue(99).buffers._users


def test_a_batch_goes_through_a_slow_device_in_parts(runtime):
    net = tower()
    loaded = runtime.load(net._graph, max_batch=8)
    loaded.rows_at_once = 3
    assert_right(loaded, net, 8)


def test_a_built_kernels_own_limit_on_work_groups_is_obeyed(runtime, monkeypatch):
    import pyopencl as cl

    def info(kernel, name, device):
        return 64 if name == cl.kernel_work_group_info.WORK_GROUP_SIZE else 0

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", info)
    net = clpool.Builder((4096,), "x").activation("tanh").output("y").build()
    loaded = runtime.load(net._graph, max_batch=2, kernels="portable")
    assert {launch.threads for launch in loaded.plan.schedules[0].launches} == {64}
    assert_right(loaded, net, 2)


@pytest.mark.parametrize("code", ["OUT_OF_RESOURCES", "OUT_OF_HOST_MEMORY", "MEM_OBJECT_ALLOCATION_FAILURE"])
def test_every_code_for_a_failed_allocation_means_out_of_memory(runtime, monkeypatch, code):
    import pyopencl as cl

    from clpool.device.executor import OutOfMemory

    def refuse(*_, **__):
        raise cl.RuntimeError(cl._cl._ErrorRecord("clCreateBuffer", getattr(cl.status_code, code), ""))

    loaded = runtime.load(tower()._graph, max_batch=8)
    monkeypatch.setattr(cl, "Buffer", refuse)
    with pytest.raises(OutOfMemory, match=code):
        loaded.executor()


def test_a_command_that_fails_in_the_middle_of_a_batch_is_noticed(runtime, monkeypatch):
    import pyopencl as cl

    net = tower()
    executor, failed = runtime.load(net._graph, max_batch=8).executor(), cl.UserEvent(runtime.context)
    failed.set_status(cl.status_code.OUT_OF_RESOURCES)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *_: failed)
    with pytest.raises(clpool.DeviceError, match="failed in a batch"):
        load_check.run(executor, net, net.sample_inputs(1))


def test_a_large_network_on_a_gpu_is_not_planned_just_to_learn_that_it_was_never_built(
    runtime, new_programs, monkeypatch
):
    from clpool.device import variants
    from clpool.device.compile_workers import Builders

    def fused():
        """As a new process would see it."""
        device = copy.copy(runtime)
        device.caps, device.programs = dataclasses.replace(runtime.caps, is_cpu=False), new_programs()
        device.builders = Builders(device.programs, runtime.device)
        return device.variants(tower(1)._graph, "fp32", "portable")[0]

    assert 0 < fused().build_seconds(1) < math.inf
    monkeypatch.setattr(variants, "_LARGE_FLOPS", 1)
    assert fused().build_seconds(1) == math.inf
    fused().build(1)
    assert (fused().build_seconds(1), fused().build_seconds(2)) == (0, math.inf)


@pytest.mark.parametrize("kernels", ["cpu", "portable"])
def test_on_a_cpu_no_batch_has_a_wider_grid_than_the_warm_up(runtime, kernels):
    net = tower(2, 24)
    for max_batch in 8, 300:
        loaded = runtime.load(net._graph, max_batch=max_batch, kernels=kernels)
        loaded.executor().warm_up()
        for schedule in loaded.plan.schedules:
            assert all(loaded.launched[x.source] >= x.groups(schedule.limit) for x in schedule.launches)
        assert_right(loaded, net, max_batch)


def test_on_a_gpu_only_new_programs_are_launched_to_warm_up(runtime, monkeypatch):
    import pyopencl as cl

    net, launches, launch = tower(2, 40), [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *args: launches.append(args) or launch(*args))
    monkeypatch.setattr(runtime.programs, "launched", {})
    for new in True, False:
        executor = runtime.load(net._graph, max_batch=64, kernels="portable").executor()
        executor._loaded.on_cpu = False
        launches.clear()
        executor.warm_up()
        assert bool(launches) == new
        inputs = net.sample_inputs(50)
        assert_close(load_check.run(executor, net, inputs), net.reference(inputs))
