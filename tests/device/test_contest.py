"""A pool takes the matrix kernels only where they prove right and faster, and loses nothing where they do not."""

import json

import numpy as np
import pytest
import structlog

import clpool
from clpool.cli import report as command
from clpool.device import contest, report
from clpool.network.accuracy import TOLERANCE, worst_error
from clpool.pool.settings import read_settings
from tests.device import matrix_unit
from tests.pool.helpers import run_pool
from tests.runtimes import PLATFORMS

NET = clpool.Builder((16, 8), "x").dense(np.random.default_rng(0).normal(size=(24, 8))).output("y").build()


@pytest.fixture
def device(monkeypatch, tmp_path):
    found = [d for d in clpool.devices() if d.working and d.platform == PLATFORMS["intel"] and d.type == "cpu"]
    monkeypatch.setenv("CLPOOL_CACHE", str(tmp_path))
    return found[0] if found else pytest.skip("needs Intel's CPU runtime (the cpu extra)")


async def kernels_served(device, faults=False):
    """Requests are checked before the contest ends, and after."""
    settings, inputs = read_settings({"max_batch": 2, "precision": "fp16"}), NET.sample_inputs(2)
    async with run_pool(NET, settings, [(device, matrix_unit.opener)]) as pool:
        results = [await pool.forward(inputs)]
        await pool.wait_ready()
        results.append(await pool.forward(inputs))
        assert all(worst_error(result, NET.reference(inputs), "fp16")[0] <= TOLERANCE["fp16"] for result in results)
        worker = pool.statistics().workers[0]
    assert (worker.last_fault is not None) == faults
    return worker.networks["default"].kernels


@pytest.mark.parametrize(
    ("fault", "kernels", "warning"),
    [
        ("none", "matrix", None),
        ("crash", "cpu", "the process"),
        pytest.param("slower", "cpu", None, marks=pytest.mark.long),
        pytest.param("hang", "cpu", "no answer", marks=pytest.mark.long),
        pytest.param("wrong probe", "cpu", "a known product came out wrong", marks=pytest.mark.long),
        pytest.param("wrong network", "cpu", "output 'y'", marks=pytest.mark.long),
    ],
)
async def test_the_contest_is_held_once_and_can_cost_only_speed(device, monkeypatch, tmp_path, fault, kernels, warning):
    monkeypatch.setenv("CLPOOL_TEST_FAULT", fault)
    with structlog.testing.capture_logs() as events:
        assert [await kernels_served(device), await kernels_served(device)] == [kernels, kernels]
    assert (tmp_path / "contests").read_text() == "held\n"
    reasons = [event["reason"] for event in events if event["event"] == "network_limited"]
    assert [warning in reason for reason in reasons] == ([True] if warning else [])


@pytest.mark.long
async def test_kernels_that_take_the_device_down_are_tried_twice(device, monkeypatch, tmp_path):
    monkeypatch.setenv("CLPOOL_TEST_FAULT", "device lost")
    assert await kernels_served(device, faults=True) == "cpu"
    assert (tmp_path / "contests").read_text() == "held\n" * 2


@pytest.mark.parametrize(
    ("new", "faster"),
    [
        ({1: 0.5, 4: 2, 16: 9}, True),
        ({1: 1.5, 4: 1}, True),
        ({1: 0.1, 4: 4.1}, False),
        ({1: 9, 4: 2}, False),
        ({1: 0.99}, False),
    ],
)
def test_it_must_be_faster_at_the_largest_batch_and_on_average(new, faster):
    assert contest.is_faster(new, {1: 1, 4: 4}) == faster


@pytest.mark.long
def test_a_report_has_the_matrix_kernels_and_their_contest(device, monkeypatch, tmp_path):
    monkeypatch.setenv("CLPOOL_TEST_FAULT", "slower")
    monkeypatch.setattr(contest, "ENTRY", "tests.device.matrix_unit:contest_main")
    monkeypatch.setattr(
        command, "try_variants", lambda *given: report.try_variants(*given, "tests.device.matrix_unit:report_main")
    )
    command.write_report(
        tmp_path / "report", {"net": NET}, read_settings({"devices": [device.index], "precision": "fp16"}), False
    )
    (found,) = [x for x in json.loads((tmp_path / "report").read_text())["devices"] if x["trials"]]
    assert [trial["ok"] for trial in found["trials"] if trial["target"] == "matrix"] == [True, True]
    verdict = found["matrix"]["net"]
    assert (verdict["probe_passed"], verdict["problem"], verdict["won"]) == (True, None, False)
    assert list(verdict["batch_seconds"]) == ["matrix", "portable"]
