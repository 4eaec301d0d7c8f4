import json
from pathlib import Path

import pytest

from tests.cli.command import clpool, clpool_json

NET = "builtin:go4-1x16"


@pytest.mark.long
def test_tune_keeps_to_its_budget_and_says_where_it_saved(tmp_path):
    (report,) = clpool_json("tune", NET, "--seconds", 3, "--max-batch", 4, CLPOOL_CACHE=str(tmp_path))
    assert len(json.loads(Path(report["file"]).read_text())["choices"]) == report["choices"]
    assert all(0 < outcome["after"] <= outcome["before"] for outcome in report["batches"])
    again = clpool("tune", NET, "--seconds", 0.01, "--max-batch", 4, "--fresh", CLPOOL_CACHE=str(tmp_path))
    assert "out of time" in again.stdout
    assert f"0 choices saved in {report['file']}" in again.stdout


def test_tune_needs_an_opencl_device():
    assert "NumPy has no kernels" in clpool("tune", NET, "-d", "numpy", status=1).stderr


@pytest.mark.long
def test_a_profile_accounts_for_all_the_work(tmp_path):
    (profile,) = clpool_json("bench", NET, "--profile", "--batch", "3", "--sources", tmp_path / "new")
    ((batch, launches),) = (one.values() for one in profile["batches"])
    assert batch == 3
    assert sum(launch["flops"] for launch in launches) > 0.9 * 3 * 2 * 16 * 9 * 16 * (18 + 32)
    assert min(profile["limits"].values()) > 0
    assert all(launch["seconds"] > 0 and launch["executed_flops"] <= launch["flops"] for launch in launches)
    assert ["void run(" in path.read_text() for path in (tmp_path / "new").iterdir()] == [True] * len(launches)
    assert "of compute" in clpool("bench", NET, "--profile", "--batch", "3").stdout
