import json

import numpy as np
import pytest

import clpool
from clpool.device.discovery import enumerate_devices, select
from clpool.device.report import standard_networks, try_variants, without_paths
from tests.cli.command import clpool as command
from tests.cli.in_process import error_of
from tests.cli.test_commands import write_pointwise


def test_a_report_has_every_variant_and_no_personal_path(tmp_path):
    net = write_pointwise(tmp_path / "secret.onnx", "x", "y")
    done = command("check", net, "--report", tmp_path / "report.json", "-d", "cpu", "--precision", "fp32")
    text = (tmp_path / "report.json").read_text()
    report = json.loads(text)
    (trials,) = [device["trials"] for device in report["devices"] if device["trials"]]
    assert (report["version"], report["complete"]) == (1, True)
    assert [trial["variant"] for trial in trials] == [
        *(f"{kind} {family} kernels" for family in ("cpu", "portable") for kind in ("fused", "per-layer")),
        "plain kernels",
    ]
    assert all(trial["ok"] and trial["error"] == 0 and trial["batch_seconds"]["1"] > 0 for trial in trials)
    assert "plain kernels" in done.stdout
    assert not any(word in text for word in ("secret", str(tmp_path), "uuid"))


def test_check_needs_a_network_or_a_report():
    assert "--report" in error_of("check", status=2)


def test_a_variant_that_crashes_the_driver_is_recorded_and_the_rest_are_tried():
    device = select(enumerate_devices(trust_cache=True), ["cpu"])[0]
    net = clpool.Builder(3).activation("relu").output("y").build()
    fused, layered = try_variants(device, "net", net, ["fp32"], "cpu", "tests.device.crashing_variant:main")
    assert (fused.ok, layered.ok) == (False, True)
    assert ".../kernel.so: driver bug" in fused.problem
    assert "some one" not in fused.problem


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ('File "/home/jo smith/x/run.py", line 3', 'File ".../run.py", line 3'),
        (r"C:\Users\Jo Smith\AppData\a.cl:3:1: error", ".../a.cl:3:1: error"),
        (r"printing 'C:\\Users\\jo\\a.cl'", "printing '.../a.cl'"),
        ("cannot write /home/jo", "cannot write .../"),
        (r"'failed\n/home/jo/a.cl'", r"'failed\n.../a.cl'"),
        ("x = a / b / c; // 1/2", "x = a / b / c; // 1/2"),
    ],
)
def test_folders_are_cut_out_of_messages(text, clean):
    assert without_paths(text) == clean


def test_the_standard_networks_have_answers_to_compare_with():
    for net in standard_networks().values():
        assert all(np.isfinite(y).all() and y.std() > 0 for y in net.reference(net.sample_inputs(2)).values())
