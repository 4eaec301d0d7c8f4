"""The tuner on a real device, with faults and gains injected into its child process."""

import functools
import json
import os
import signal
import time

import msgspec
import pytest

import clpool
from clpool.device.tuning import database
from clpool.device.tuning.runner import BenchmarkRunner, Job
from clpool.device.tuning.tuner import tune
from tests.kernels.cases import Sheet

FATES = ["crash", "hang", "wrong", "faster"]


def rigged(channel):
    """A child in which the first four candidates for the largest batch meet FATES, and the rest are slower."""
    from clpool.device.tuning import benchmarks

    compare = benchmarks.Benchmarks.compare

    def rigged_compare(self, limit, old, new, queues):
        order = [(subject, name) for subject, names in self.choices(limit, {}).items() for name in names[1:]]
        changed = next(iter(new.items() - old.items()), None)
        fate = dict(zip(order, FATES, strict=False)).get(changed) if limit > 1 else None
        if fate == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fate == "hang":
            time.sleep(600)
        if fate == "wrong":
            self._expected = {name: y + 1 for name, y in self._expected.items()}
        if fate:
            compare(self, limit, old, new, queues)
        return 1.0, 1.0 if changed is None else 0.5 if fate == "faster" else 0.99

    benchmarks.Benchmarks.compare = rigged_compare
    benchmarks.main(channel)


def with_a_bad_third_queue(channel):
    """A child in which each plan's third executor computes on other inputs."""
    from clpool.device.tuning import benchmarks

    class Loaded(benchmarks.Loaded):
        made = 0

        def executor(self, **options):
            executor = super().executor(**options)
            self.made += 1
            if self.made == 3:
                start = executor.start
                executor.start = lambda inputs, outputs: start([x + 1 for x in inputs], outputs)
            return executor

    benchmarks.Loaded = Loaded
    benchmarks.main(channel)


@functools.cache
def device():
    return next((d for d in clpool.devices() if d.working and d.type == "cpu"), None)


@pytest.fixture
def net(monkeypatch, tmp_path):
    if device() is None:
        pytest.skip("needs an OpenCL CPU runtime")
    monkeypatch.setenv("CLPOOL_CACHE", str(tmp_path))
    s = Sheet()
    s["y"] = s.conv(s.input(3, 4, 4), 8, (1, 1))
    return s.network()


@pytest.mark.long
def test_a_tuner_outlives_bad_candidates_and_a_pool_uses_what_it_kept(net, tmp_path):
    with BenchmarkRunner(net, Job(device(), "fp32", "auto", 4), f"{__name__}:rigged") as bench:
        *_, outcome = tune(bench, 120, False, lambda _: None, patience=6)
        key = bench.opened.key
    assert (outcome.batch, outcome.before, outcome.after, outcome.complete) == (4, 1, 0.5, True)
    for failure, cause in zip(outcome.failed, ["signal 11", "no answer", "from the reference"], strict=True):
        assert cause in failure
    document = json.loads(key.path.read_text())
    assert (document["version"], len(document["choices"])) == (1, 1)

    def programs_of_a_pool():
        for path in (tmp_path / "programs").iterdir():
            path.unlink()
        with clpool.BlockingPool(net, devices=device().index, max_batch=4):
            return set(os.listdir(tmp_path / "programs"))

    tuned = programs_of_a_pool()
    with BenchmarkRunner(net, Job(device(), "fp32", "auto", 4)) as bench:
        tune(bench, 1e-9, True, lambda _: None)
    assert database.stored(key) == {}
    assert programs_of_a_pool() != tuned


def test_batches_that_are_timed_together_are_checked_on_every_queue(net):
    with BenchmarkRunner(net, Job(device(), "fp32", "auto", 4), f"{__name__}:with_a_bad_third_queue") as bench:
        times = bench.compare(4, {}, {}, 120, queues=2)
        assert min(times.old, times.new) > 0
        with pytest.raises(clpool.DeviceError, match="from the reference"):
            bench.compare(4, {}, {}, 120, queues=3)


def test_a_tuning_belongs_to_one_driver_and_kernel_source_and_survives_new_weights(net):
    key = database.Key("card | driver 1", "cpu", "fp32", database.kernel_digest(), database.signature(net._graph))
    database.store(key, {"subject": "candidate"})
    retrained = net.with_weights({name: 2 * array for name, array in net.weights.items()})
    assert database.stored(msgspec.structs.replace(key, network=database.signature(retrained._graph)))
    for change in ({"device": "card | driver 2"}, {"kernels": "other"}, {"network": "other"}):
        assert database.stored(msgspec.structs.replace(key, **change)) == {}


def test_a_cache_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CLPOOL_CACHE", str(tmp_path / "file"))
    with pytest.raises(clpool.Error, match=r"cannot save a tuning in .*file/tunings: Not a directory.*CLPOOL_CACHE"):
        database.store(database.Key("card", "cpu", "fp32", "kernels", "network"), {})


@pytest.mark.parametrize("damage", [lambda text: text[:30], lambda text: text.replace('"version": 1', '"version": 2')])
def test_a_damaged_or_newer_tuning_is_left_alone(net, damage):
    key = database.Key("card", "cpu", "fp32", "kernels", "network")
    database.store(key, {"subject": "candidate"})
    key.path.write_text(damage(key.path.read_text()))
    assert database.stored(key) == {}
