"""The real networks and their golden outputs, which live beside the repository under their own licences."""

import os
from pathlib import Path

import numpy as np
import pytest

SHARED = Path(os.environ.get("CLPOOL_TEST_DATA", Path(__file__).resolve().parents[2] / "shared"))


def shared_file(folder, name):
    path = SHARED / folder / name
    if not path.exists():
        pytest.skip(f"needs {folder}/{name} in ../shared, or in $CLPOOL_TEST_DATA")
    return path


def network_path(name):
    return shared_file("networks", name)


def golden(name, net):
    """The inputs and expected outputs for the network file `name`, under the names that `net` gives them."""
    with np.load(shared_file("golden", f"{name.split('.')[0]}.npz")) as arrays:
        return tuple(
            {key: arrays[f"{side}.{key.rsplit('/')[-1]}"] for key in specs}
            for side, specs in (("in", net.inputs), ("out", net.outputs))
        )
