"""Every operator against NumPy, in every family and precision that a device here can run."""

import linecache
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from clpool.compiler.compile import Compiler
from clpool.compiler.targets.nvidia.capabilities import TURING_MMA
from clpool.compiler.targets.portable.target import Portable
from clpool.network import layers
from clpool.network.conditioning import _Noise
from clpool.network.graph import Operator
from clpool.network.operators import NAMES
from clpool.network.reductions import Attention, Normalize
from tests.kernels import emulation
from tests.kernels.cases import SHEETS, Sheet, convolutions, depthwise, products, sheet, tower, transformer
from tests.manual import code_blocks
from tests.runtimes import NO_WGMMA, Target, assert_close, run_on, runtime_for

LESSER_CARD = (*NO_WGMMA, ("local_bytes", 47 << 10))
TURING = (("matrix_unit", TURING_MMA), ("local_bytes", 62 << 10))
WAYS = [
    (Target("pocl", "cpu"), "fp32"),
    (Target("intel", "cpu", (("vector_width", 8),)), "fp16"),
    (Target("intel", "portable"), "fp32"),
    (Target("gpu", "portable"), "fp32"),
    (Target("gpu", "portable"), "fp16"),
    (Target("gpu", "nvidia"), "fp16"),
    (Target("gpu", "nvidia", LESSER_CARD), "fp16"),
    (Target("gpu", "matrix"), "fp16"),
    *((target, "fp16") for target in emulation.ON_GPU),
]


def check(cases, target, precision, rows=3, **options):
    net, inputs = cases.network(), cases.draw(rows)
    assert_close(run_on(target, net, inputs, precision, **options), net.reference(inputs), precision)


def test_the_cases_cover_every_operator():
    covered = {type(tensor.op) for fill in SHEETS for tensor in sheet(fill).network()._graph.tensors}
    defined = {op for op in Operator.__subclasses__() if op.__module__.startswith("clpool.network")}
    assert defined == {*NAMES, _Noise}  # which only the reference runs
    assert set(NAMES) <= covered


def test_the_manuals_new_operator_runs_on_a_device():
    root = Path(__file__).parents[2]
    translator, program, _ = code_blocks("extending.md")
    assert translator in (root / "clpool/formats/onnx/operators/norms.py").read_text("utf-8")
    exec(program, defined := {})
    s = Sheet()
    s["difference"] = defined["Difference"](1)(s.input(4, 5, 6))
    check(s, Target("pocl"), "fp32")


@pytest.mark.parametrize(("target", "precision"), WAYS, ids=str)
@pytest.mark.parametrize("fill", SHEETS)
def test_operators_match_the_reference(fill, target, precision):
    check(sheet(fill), target, precision)


@pytest.mark.long
@pytest.mark.parametrize("fill", [convolutions, products, transformer])
def test_portable_kernels_run_on_pocl(fill):
    check(sheet(fill), Target("pocl", "portable"), "fp16")


@pytest.mark.parametrize("caps", [(), NO_WGMMA, TURING], ids=str)
@pytest.mark.parametrize("fill", [depthwise, convolutions, products, tower])
def test_tensor_cores_at_a_large_batch(fill, caps):
    check(sheet(fill), Target("gpu", "nvidia", caps), "fp16", rows=251, limit=256)


@pytest.mark.parametrize("target", [Target("intel", "portable"), Target("gpu", "portable")], ids=str)
def test_depthwise_runs_that_do_not_divide_the_width(target):
    check(sheet(depthwise), target, "fp32", rows=67, limit=2048)


@pytest.mark.parametrize(
    "target", [Target("intel", "portable"), Target("pocl", "cpu"), Target("gpu", "portable")], ids=str
)
@pytest.mark.long
def test_winograd_on_a_ragged_board(target):
    s = Sheet()
    x = s.conv(s.input(3, 7, 11), 98, (1, 1))
    s["y"] = layers.apply("relu", layers.add(s.conv(x, 98), x))
    s["z"] = s.conv(layers.apply("relu", s.conv(s.outputs["y"], 98)), 98)  # one map is kept, and one only handed on
    check(s, target, "fp32")


@pytest.mark.parametrize("target", [Target("pocl", "cpu"), Target("intel", "cpu", (("vector_width", 8),))], ids=str)
@pytest.mark.long
def test_a_lone_position_on_a_small_board_reads_half_the_winograd_weights(target):
    s = Sheet()
    s["y"] = s.conv(layers.apply("relu", s.conv(s.input(37, 6, 7), 70)), 40)
    compiler = Compiler(s.network()._graph, runtime_for(target).caps, "fp32", "cpu")
    lone, many = (compiler.plan([limit], {}).schedules[0].launches for limit in (1, 256))
    assert sum(launch.weight_bytes for launch in lone) < 0.7 * sum(launch.weight_bytes for launch in many)
    check(s, target, "fp32", rows=1)


@pytest.mark.parametrize("target", [Target("intel", "cpu"), Target("gpu")], ids=str)
def test_inputs_travel_as_bytes_and_halves(target):
    s = sheet(convolutions)
    net, whole = s.network(), np.random.default_rng(0).integers(0, 200, (3, 3, 7, 9))
    for dtype in (np.uint8, np.float16, bool):
        assert_close(run_on(target, net, whole.astype(dtype)), net.reference(whole.astype(dtype)))


@pytest.mark.parametrize("target", [Target("intel", "cpu"), Target("gpu")], ids=str)
def test_a_nan_is_not_hidden_by_an_activation_or_a_maximum(target):
    s = Sheet()
    roots = layers.apply("sqrt", s.input(16))
    s["relu"], s["clip"] = layers.apply("relu", roots), layers.clip(roots, 0, 6)
    s["max"] = layers.reduce("max", roots, [0])
    results = run_on(target, s.network(), np.arange(16.0) - 1)
    assert [np.isnan(y).sum() for y in results.values()] == [1, 1, 1]


def test_loading_again_leaves_no_generated_python_behind():
    s = Sheet()
    s["y"] = layers.apply("relu", s.input(4))
    counts = []
    for _ in range(3):
        check(s, Target("pocl"), "fp32")
        counts.append(len(linecache.cache))
    assert counts[0] == counts[2]


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs oclgrind")
def test_portable_kernels_are_clean_under_oclgrind(tmp_path):
    script = "from tests.kernels.test_operators import under_oclgrind; under_oclgrind()"
    flags = ["--data-races", "--uniform-writes"]
    environment = {**os.environ, "CLPOOL_CACHE": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["OCL_ICD_FILENAMES"] = "/usr/lib/oclgrind/liboclgrind-rt-icd.so"
    done = subprocess.run(
        ["oclgrind", *flags, sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120
    )
    reports = [line for line in done.stderr.splitlines() if not line.endswith(" generated.")]  # counts of warnings
    assert (done.returncode, done.stdout, reports) == (0, "checked\n", [])


def under_oclgrind():
    """Each portable template once: maps, reductions, products, depthwise, Winograd's steps, attention and norms."""
    s = Sheet()
    Portable.splits_winograd = lambda _, op: op.n == 6  # an interpreter is too slow for the real threshold
    s["winograd"] = layers.reduce("mean", s.conv(s.conv(s.input(3, 5, 3), 6), 6), [1, 2])
    s["batched"] = layers.matmul(s.input(2, 3, 5), s.input(2, 5, 6))
    s["depthwise"] = s.conv(s.input(3, 2, 5), 3, groups=3)
    s["attention"] = Attention(1)(s.input(1, 2, 3), s.input(1, 34, 3), s.input(1, 34, 2))
    s["norm"] = Normalize((1,), 1e-5, center=True)(s.input(3, 40))
    check(s, Target("oclgrind", "portable"), "fp32", rows=1)
    check(sheet(tower, 8, (3, 2), 1), Target("oclgrind", "portable"), "fp16", rows=2)
    print("checked")
