"""The choice of precision and kernels, the switch to faster ones and the self-test, on scripted variants."""

import dataclasses
import queue
import threading
import types

import numpy as np
import pytest

import clpool
from clpool.device import load_check
from clpool.device.audit import Auditor
from clpool.device.backend import NumpyExecutor, NumpyLoaded, NumpyRuntime
from clpool.device.loader import Loader
from clpool.device.messages import Load

NET = clpool.Builder((4,), "x").dense(np.eye(4) * 2).output("y").build()
X = {"x": np.ones((1, 4), np.float32)}


@dataclasses.dataclass
class Scripted:
    name: str
    quick: bool = False
    seconds: float = 0
    fault: str | None = None
    precision: str = "fp32"
    headroom: bool = False
    family: str = "fake"
    may_build: threading.Event | None = None
    open: int = 0
    batches: list = dataclasses.field(default_factory=list)
    steps: queue.Queue | None = None
    """The batch sizes of each schedule as it is built, and None for the last."""
    built: list = dataclasses.field(default_factory=list)
    warm: bool = False
    executors: list = dataclasses.field(default_factory=list)

    def build_seconds(self, max_batch):
        return self.seconds

    def start_build(self, max_batch, *, urgent):
        pass

    def build(self, max_batch, watcher=None):
        assert self.may_build is None or self.may_build.wait(60)
        while watcher and self.steps and (sizes := self.steps.get(timeout=60)):
            self.built.append(sizes)
            watcher.schedule_built()
            self.steps.task_done()
        if self.fault == "build":
            raise clpool.DeviceError("the compiler\n  says no")

    def load(self, max_batch, *, partly=False):
        self.build(max_batch)
        self.open += 1
        loaded = ScriptedLoaded(self, max_batch)
        if partly:
            loaded.batch_sizes = sorted(self.built, key=min)
        return loaded


class ScriptedLoaded(NumpyLoaded):
    def __init__(self, variant, max_batch):
        super().__init__(NET, max_batch)
        self.variant, self.family, self.is_warm = variant, variant.name, variant.warm

    def executor(self, queue=None):
        self.variant.executors.append(queue)
        return ScriptedExecutor(self.variant)

    def close(self):
        self.variant.open -= 1


class ScriptedExecutor(NumpyExecutor):
    def __init__(self, variant):
        super().__init__(NET)
        self.variant = variant

    def warm_up(self):
        if self.variant.fault == "launch":
            raise clpool.DeviceError("OUT_OF_RESOURCES")

    def start(self, inputs, outputs):
        super().start(inputs, outputs)
        self.variant.batches.append(len(inputs[0]))
        outputs[0] += self.variant.fault == "wrong"
        outputs[0] *= np.nan if self.variant.fault == "overflow" else 1


class Bench(NumpyRuntime):
    def __init__(self, *variants):
        self.all, self.sent = variants, queue.SimpleQueue()
        self.prefers_fp16 = any(variant.precision == "fp16" for variant in variants)
        self.loader = Loader(self, MemoryError, 2, self.sent.put)
        threading.Thread(target=self.loader.upgrade_forever, daemon=True).start()

    def variants(self, graph, precision, kernels, headroom):
        return [variant for variant in self.all if (variant.precision, variant.headroom) == (precision, headroom)]

    def install(self, key=0, max_batch=8, **fields):
        ready = self.loader.load(Load(key, "auto", max_batch, "auto", **fields), NET)
        self.loader.start_upgrade(key)
        return ready


@pytest.mark.parametrize(("fault", "says"), [("build", "compiler says no"), ("launch", "OUT_OF"), ("wrong", "'y'")])
def test_kernels_that_fail_give_way_to_simpler_ones(fault, says):
    bench = Bench(Scripted("fused", fault=fault), Scripted("layers", True, fault=fault), Scripted("plain", True))
    ready = bench.install()
    assert (ready.family, ready.building, [variant.open for variant in bench.all]) == ("plain", False, [0, 0, 1])
    assert [text.split(":")[0] for text in ready.compromises] == [
        "using the plain, as the fused failed",
        "using the plain, as the layers failed",
    ]
    assert says in ready.compromises[0]


def test_the_best_kernels_failure_is_the_one_reported():
    with pytest.raises(clpool.DeviceError, match="says no"):
        Bench(Scripted("fused", fault="build"), Scripted("plain", True, fault="launch")).install()


def test_a_network_that_keeps_ending_the_process_skips_its_best_kernels():
    bench = Bench(Scripted("fused"), Scripted("plain", True))
    ready = bench.install(skip=5)
    assert (ready.family, bench.all[0].batches) == ("plain", [])
    assert "leaving out the fused" in ready.compromises[0]


def test_a_network_that_cannot_bear_fp16_tries_no_other_target_in_it():
    other = Scripted("portable", precision="fp16", family="other")
    ready = Bench(Scripted("fused", precision="fp16", fault="wrong"), other, Scripted("wide")).install()
    assert (ready.precision, ready.family, other.batches) == ("fp32", "wide", [])
    assert ready.compromises[0].startswith("using fp32, as fp16 failed: output 'y'")


def test_activations_that_overflow_are_scaled_down_before_fp16_is_given_up():
    plain = Scripted("fused", precision="fp16", fault="overflow")
    bench = Bench(plain, Scripted("scaled", precision="fp16", headroom=True), Scripted("wide"))
    ready = bench.install(0)
    assert (ready.precision, ready.family, ready.compromises) == ("fp16", "scaled", [])
    plain.fault = None
    assert bench.install(1).family == "fused"


@pytest.mark.parametrize("seconds", [60, float("inf")])
def test_quick_kernels_serve_until_the_fused_ones_are_built_and_a_swap_does_not_wait(seconds):
    fused, quick = Scripted("fused", seconds=seconds, may_build=threading.Event()), Scripted("layers", True)
    bench = Bench(fused, quick)
    for key in (0, 1):
        ready = bench.install(key)
        assert (ready.family, ready.building, ready.compromises) == ("layers", True, [])
    bench.loader.unload(0)
    fused.may_build.set()
    upgraded = bench.sent.get(timeout=60)
    assert (upgraded.key, upgraded.ready.family, upgraded.ready.building) == (1, "fused", False)
    assert (fused.open, quick.open) == (1, 0)
    assert {executor.variant.name for executor in bench.loader.instances[1].executors} == {"fused"}


@pytest.mark.parametrize("fault", [None, "wrong", "launch"])
def test_each_schedule_serves_once_it_is_built_and_has_passed_its_check(fault):
    fused, quick = Scripted("fused", seconds=60, steps=queue.Queue()), Scripted("layers", True)
    bench = Bench(fused, quick)
    bench.install()
    instance = bench.loader.instances[0]

    def fused_sizes(built=None):
        if built:
            fused.steps.put(built)
            fused.steps.join()
        fused.batches.clear()
        for rows in range(1, 9):
            assert (load_check.run(instance.executors[rows % 2], NET, {"x": X["x"].repeat(rows, 0)})["y"] == 2).all()
        return list(fused.batches)

    assert fused_sizes(range(3, 5)) == [3, 4]
    assert instance.demand == dict.fromkeys(range(1, 9), 1)
    assert (instance.self_test(), len(instance.run_every_way(X)), fused.open) == (None, 2, 1)
    fused.fault = fault
    assert fused_sizes(range(1, 3)) == ([] if fault else [1, 2, 3, 4])
    fused.steps.put(None)
    assert bench.sent.get(timeout=60).ready.family == ("layers" if fault else "fused")
    assert (len(fused_sizes()), fused.open, quick.open) == ((0, 0, 1) if fault else (8, 1, 0))


def test_an_unload_frees_the_schedules_that_serve_early():
    bench = Bench(fused := Scripted("fused", seconds=60, steps=queue.Queue()), Scripted("layers", True))
    bench.install()
    for step in range(1, 3), range(3, 5):
        fused.steps.put(step)
        fused.steps.join()
        if bench.loader.instances:
            bench.loader.unload(0)
    assert [variant.open for variant in bench.all] == [0, 0]
    fused.steps.put(None)


def test_a_network_with_large_buffers_is_kept_off_the_spare_queues(monkeypatch):
    bench = Bench(Scripted("fused"))
    bench.loader._most_queues = 4
    assert [bench.install(key).queues for key in range(3)] == [2, 2, 3]
    monkeypatch.setattr(ScriptedLoaded, "queue_bytes", 1 << 30)
    assert bench.install(3).queues == 2


@pytest.mark.parametrize("fault", [None, "wrong"])
def test_kernels_that_have_run_before_are_checked_on_the_queues_while_those_wait(fault, monkeypatch):
    bench = Bench(variant := Scripted("fused"), Scripted("plain", True))
    bench.install(0)
    locks, free, start = bench.loader.instances[0].locks, [], ScriptedExecutor.start

    def noted_start(executor, *tensors):
        if executor.variant is variant:
            free.extend(lock for lock in locks if not lock._lock.locked())
        start(executor, *tensors)

    monkeypatch.setattr(ScriptedExecutor, "start", noted_start)
    variant.warm, variant.fault, variant.executors = True, fault, []
    assert bench.install(1).family == ("plain" if fault else "fused")
    assert (sorted(variant.executors), free) == ([0, 1], [])
    assert not any(lock._lock.locked() for lock in locks)


@pytest.mark.parametrize("fault", ["build", "launch", "wrong"])
def test_a_failed_background_build_costs_only_speed(fault):
    bench = Bench(Scripted("fused", seconds=60, fault=fault), Scripted("layers", True))
    assert bench.install().building
    ready = bench.sent.get(timeout=60).ready
    assert (ready.family, [variant.open for variant in bench.all]) == ("layers", [0, 1])
    assert ready.compromises[0].startswith("using the layers, as the fused failed")


@pytest.mark.parametrize("quick", [Scripted("layers", True, seconds=50), Scripted("layers", True, fault="build")])
def test_fused_kernels_are_waited_for_where_quick_ones_are_no_help(quick):
    ready = Bench(Scripted("fused", seconds=60), quick).install()
    assert (ready.family, ready.building) == ("fused", False)


@pytest.mark.parametrize("broken", [False, True])
def test_a_wrong_result_that_the_device_does_not_repeat_is_its_fault_even_if_it_passes_its_self_test(broken):
    bench = Bench(variant := Scripted("fused"))
    bench.loader.load(Load(0, "fp32", 8, "auto"), NET)
    variant.fault = "wrong" if broken else None
    assert bool(bench.loader.instances[0].self_test()) == broken
    auditor = Auditor(1, bench.loader.instances, bench.sent.put)
    threading.Thread(target=auditor.run, daemon=True).start()
    auditor.offer(0, X, {"y": X["x"] * 5})
    assert bench.sent.get(timeout=60).cause == "device"


@pytest.mark.parametrize(("each", "safe"), [(1e-4, 256), (0.01, 50), (0.2, 2), (3.0, 1)])
def test_no_batch_nears_a_displays_time_limit_from_the_first_one_on(each, safe, monkeypatch):
    bench = Bench(variant := Scripted("fused"))
    bench.launch_seconds = 0.5001
    monkeypatch.setattr(load_check, "time", types.SimpleNamespace(perf_counter=lambda: each * sum(variant.batches)))
    monkeypatch.setattr(load_check, "run_schedules", lambda *_: [])  # a real executor cuts its batches into parts
    assert bench.install(max_batch=256).max_batch == 256
    assert (variant.batches[0], bench.loader.instances[0].deployment.loaded.rows_at_once) == (1, safe)
    assert max(variant.batches) <= safe
