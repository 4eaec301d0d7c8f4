from pathlib import Path

import numpy as np
import pytest

import clpool
from clpool.pool.settings import Options, Settings, read_settings
from clpool.serve.settings import ServerSettings


def test_arguments_override_the_file_which_overrides_the_defaults(tmp_path):
    path = tmp_path / "pool.toml"
    path.write_bytes(
        b'\xef\xbb\xbfversion = 1\r\n[pool]\r\nmax_batch = 7\r\nqueues = 3\r\ndevices = [0, "cpu"]\r\nspin = 0\r\n'
    )
    settings = read_settings({"config": path, "queues": np.int64(2), "max_batch": None})
    assert (settings.max_batch, settings.queues, settings.devices, settings.spin) == (7, 2, [0, "cpu"], 0)
    assert settings.precision == read_settings({}).precision == "auto"
    assert read_settings({"devices": (1, 2)}).devices == [1, 2]


def test_every_setting_is_an_argument_and_is_documented():
    assert set(Options.__annotations__) == {"config", *Settings.__struct_fields__}
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert [
        name for name in Settings.__struct_fields__ + ServerSettings.__struct_fields__ if f"`{name}`" not in page
    ] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[pool]\nmax_bacth = 3", "unknown setting 'max_bacth'; did you mean 'max_batch'"),
        (b"max_batch = 3", r"'max_batch' at the top level; put it under \[pool\]"),
        (b"[poool]", r"'poool'.*expected \[pool\]"),
        (b"version = 2", "version 1, got 2"),
        (b"[pool]\nmax_batch = 0", "max_batch cannot be 0"),
        (b"[pool]\nprecision = 'fp8'", "precision cannot be 'fp8'.*'fp16'"),
        (b"[pool]\nbatch_timeout = nan", "batch_timeout cannot be nan"),
        (b"[pool]\nqueues = two", "not valid TOML.*line 2"),
        ("[pool]".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "bad.toml").write_bytes(text)
    with pytest.raises(clpool.RequestError, match=f"bad.toml: .*{message}"):
        read_settings({"config": tmp_path / "bad.toml"})


def test_bad_arguments_fail_before_anything_starts(tmp_path):
    with pytest.raises(clpool.RequestError, match="unknown setting 'device'; did you mean 'devices'"):
        clpool.open_pool("builtin:chess-1x4", device="cpu")
    with pytest.raises(clpool.RequestError, match=r"none\.toml: cannot read"):
        clpool.BlockingPool("builtin:chess-1x4", config=tmp_path / "none.toml")
    with pytest.raises(clpool.RequestError, match="path of a TOML file"):
        clpool.open_pool("builtin:chess-1x4", config={"max_batch": 1})


def test_numpy_in_any_letter_case_looks_for_no_device(monkeypatch):
    monkeypatch.delattr("clpool.pool.opening.enumerate_devices")
    with clpool.BlockingPool("builtin:go3-0x2", devices="NumPy") as pool:
        assert pool.statistics().workers[0].device == "NumPy"
