"""The onnx package's node tests on NumPy, and the lists of what is supported and what is excluded."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pytest

from clpool.errors import NetworkError
from clpool.formats.onnx.operators import OPERATORS
from tests.onnx_reader.models import read
from tests.onnx_reader.node_cases import (
    agrees,
    as_position,
    batch_model,
    cases,
    excluded,
    exclusions,
)


def passes(case):
    net, inputs, expected = as_position(case)
    actual = net.reference(inputs)
    return all(agrees(case, actual[name], array) for name, array in expected.items())


def included(operator):
    return [case for case in cases().values() if case.operator == operator and not excluded(case.name)]


# The package has no case that keeps its sequence inside the model; test_control.py has some.
@pytest.mark.parametrize("operator", sorted(name for name in OPERATORS if "Sequence" not in name))
def test_cases_pass_as_one_position(operator):
    assert included(operator)
    assert [case.name for case in included(operator) if not passes(case)] == []


def layouts(rows):
    """The rows, with the batch at each place that it could have in a tensor's row-major order."""
    size = rows[0].size
    return (rows.reshape(len(rows), runs, -1).swapaxes(0, 1) for runs in range(1, size + 1) if size % runs == 0)


@pytest.mark.parametrize("batch", ["N", None], ids=["symbolic", "fixed"])
def test_cases_pass_with_their_first_axis_as_the_batch_unless_refused(batch):
    accepted, wrong = 0, []
    for case in cases().values():
        if excluded(case.name) or (not case.data or min(a.shape[:1] for a in case.data.values()) < (2,)):
            continue
        if case.operator == "DynamicQuantizeLinear":
            continue  # it takes the range of each position
        model, inputs = batch_model(case, batch)
        if not all(np.isfinite(array).all() for array in inputs.values()):
            continue
        try:
            net = read(model)
        except NetworkError:
            continue
        if any(spec.shape == inputs[name].shape for name, spec in net.inputs.items()):
            continue  # it is read as a model with no batch axis
        accepted += 1
        for name, rows in net.reference(inputs).items():
            expected = case.outputs[name]
            if rows.size == expected.size:
                right = any(agrees(case, whole.reshape(expected.shape), expected) for whole in layouts(rows))
            else:  # it depends on no input
                right = agrees(case, np.broadcast_to(rows[0], expected.shape), expected)
            wrong += [case.name] * (not right)
    assert wrong == []
    assert accepted > 400


def test_manual_lists_the_supported_operators():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text("utf-8")
    first_cells = re.findall(r"^\| (`[^|]+)", page.split("## Supported operators")[1], re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(first_cells))) == sorted(OPERATORS)


def test_only_cases_that_fail_are_excluded():
    def fails(case):
        try:
            return not passes(case)
        except NetworkError:
            return True

    assert [name for name, case in cases().items() if excluded(name) and not fails(case)] == []
    assert [pattern for pattern in exclusions() if not any(fnmatchcase(name, pattern) for name in cases())] == []
