"""`Network.save`, and what `load` makes of its files."""

import base64
import gzip
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import clpool

X = np.arange(8, dtype=np.float32).reshape(2, 4)

FIRST_VERSION = (
    "H4sIAAAAAAACA7VRsW7bMBB1kKFA53xAcFMHobBl1wm0FP2AAEGSzRWKs0TZQimSII8JDENAkK17io7Z8gOZunToUKBjp+79hX5AQ0p2IslBkAy9"
    "hby79969w31KuJKSv9zq1fFqe/WuCks4ZdrkUkA0CCBlJtG5oiqHqc057QpGZ1J/hACEdH2IJkswiiXuAxmXSMMQgskojstgCVIxjSS1Yx8xM0fF"
    "HA+JdD615MmOW1WjySAYOQrkQlnyqv1K4BS5ZR6W0sLD7kfcEUNHDEBmmWEEUd9pCCwqaPL6jOWzOUHHyolGYZQ0m2akTpmuzPRbZsLuNgdIB5ZD"
    "AzIIhs9dOWzNGD154ca6w7C17zRH0932nVJ8seEhsyJZ3RXTFJpG3gTj+LkahGLeEtmLy/g+Xda/+jzS0rq6gGjfVQwWirMm7rH9B+PWxUf90kmQ"
    "v2kmdeGHu67zXlhCb8/rOkTBCFMkrDOnmn6Qat2HqUSdQiQs5w2HdVoNrlTKcreOXu/8bW8jmjX/fwjT7D2GeUp0uQ/l61r3/R9+NmN2/Ofv1edj"
    "FV78/PHvxe9v74++fr+8+XV4uZPMv1xH41s2bBIokAQAAA=="
)
"""`small(1)`, as version 1 of the format has it, gzipped."""


def small(scale):
    return clpool.Builder(4).dense(scale * np.eye(4)[:2], np.ones(2), name="fc").activation("tanh").output("y").build()


def test_a_network_comes_back_whole(tmp_path):
    net = clpool.load("builtin:go5-1x4").with_symmetries((5, 5), ["planes", "policy"])
    net.save(path := tmp_path / "new folder" / "best.clpool")
    loaded, inputs = clpool.load(path), net.sample_inputs(3)
    assert (loaded.description, loaded.inputs, loaded.outputs) == (net.description, net.inputs, net.outputs)
    assert loaded.metadata == net.metadata
    np.testing.assert_equal(dict(loaded.weights), dict(net.weights))
    np.testing.assert_equal(loaded.reference(inputs), net.reference(inputs))
    np.testing.assert_equal(vars(loaded._symmetries), vars(net._symmetries))
    assert list(clpool.load(path, outputs=["value"]).outputs) == ["value"]


def test_version_1_opens():
    net = clpool.load(base64.b64decode(FIRST_VERSION))
    np.testing.assert_allclose(net.reference(X)["y"], np.tanh(X[:, :2] + 1), rtol=1e-6)
    assert set(net.weights) == {"fc.weight", "fc.bias"}


def test_any_damage_is_refused():
    whole = gzip.decompress(base64.b64decode(FIRST_VERSION))
    flipped = (whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in range(8, len(whole)))
    for contents in (*flipped, *(whole[:length] for length in range(8, len(whole))), whole + b"\0"):
        with pytest.raises(clpool.NetworkError, match=r"damaged|truncated|past the limit"):
            clpool.load(contents)
    with pytest.raises(clpool.NetworkError, match="a later clpool saved it: it is in format 2"):
        clpool.load(whole[:8] + b"\2" + whole[9:])


@pytest.mark.parametrize(("error", "raised"), [(KeyboardInterrupt,) * 2, (OSError, clpool.NetworkError)])
def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch, error, raised):
    small(1).save(path := tmp_path / "best.clpool")
    old = path.read_bytes()

    def interrupt(*_):
        raise error

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(raised):
        small(2).save(path)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (old, ["best.clpool"])


def test_where_a_network_cannot_be_saved(tmp_path):
    for path, message in (tmp_path, "a folder or a device"), (None, "expected a path"), ("a\0", "expected a path"):
        with pytest.raises(clpool.NetworkError, match=message):
            small(1).save(path)


def test_a_pool_and_a_command_take_the_file(tmp_path):
    small(2).save(path := tmp_path / "best.clpool")
    with clpool.BlockingPool(small(1), devices="numpy") as pool:
        pool.swap(path)
        np.testing.assert_allclose(pool.forward(X)["y"], np.tanh(2 * X[:, :2] + 1), rtol=1e-6)
    command = [sys.executable, "-m", "clpool", "inspect", path, "--json"]
    assert '"y"' in subprocess.run(command, capture_output=True, text=True, timeout=100, check=True).stdout
