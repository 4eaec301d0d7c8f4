"""The ONNX Runtime library against a real server, with the onnxruntime package as the judge of shapes and values."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from clpool.onnxruntime.build import NAMES, library
from tests.clients.ort_api import SLOTS, Api, Refused, Session
from tests.pool.helpers import wait_until
from tests.serve.servers import ServerThread

pytestmark = pytest.mark.skipif(shutil.which("cc") is None, reason="needs cc")


def model(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> graph {graph}')


RELU = model("(float[batch, 3] x) => (float[batch, 3] y) { y = Relu(x) }")


@pytest.fixture(scope="module")
def server():
    with ServerThread({}, allow_swap=True, max_request_bytes=1 << 18) as running:
        yield running


@pytest.fixture(scope="module")
def api(server, tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / NAMES[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", "cc -Wall -Wextra -Wconversion -Wshadow -Werror")
        patch.setenv("CLPOOL_ADDRESS", server.address)
        path.write_bytes(library())
        yield Api(path)


def random(*shape, dtype=np.float32):
    return np.asarray(np.random.default_rng(sum(shape)).normal(0, 3, shape)).astype(dtype)


def compare(session, source, **inputs):
    real = onnxruntime.InferenceSession(source.SerializeToString() if hasattr(source, "graph") else source)
    names = [output.name for output in real.get_outputs()][::-1]
    for found, expected in zip(session.run(names, inputs), real.run(names, inputs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("graph", "runs"),
    [
        pytest.param(RELU, [{"x": (1, 3)}, {"x": (0, 3)}, {"x": (30_000, 3)}], id="one, none and too many rows"),
        pytest.param(
            "(float[2, N, 3] h, float[N, 3] x) => (float[2, N, 3] y, float[3, N] t) { y = Add(h, x) t = Transpose(x) }",
            [{"h": (2, 5, 3), "x": (5, 3)}, {"h": (2, 9000, 3), "x": (9000, 3)}],
            id="a later axis",
        ),
        pytest.param(
            "(float[N, 4, 3] x) => (float[M, 3] y, float[K, 3] z) <int64[2] s = {-1, 3}>"
            "{ y = Reshape(x, s) t = Transpose<perm = [1, 0, 2]>(x) z = Reshape(t, s) }",
            [{"x": (5, 4, 3)}],
            id="a merged axis",
        ),
        pytest.param(
            "(float[N, 3] x, float[1, 3] b) => (float[N, 3] y, float[2] c) <float[2] k = {1, 2}>"
            "{ y = Mul(x, b) c = Neg(k) }",
            [{"x": (4, 3), "b": (1, 3)}],
            id="an input for all, and a constant output",
        ),
        pytest.param("(float[4, 3] x) => (float[4, 3] y) { y = Abs(x) }", [{"x": (4, 3)}], id="a fixed batch"),
        pytest.param(
            "(float[1, 2, 3] x) => (float[3, 2, 1] y, float s) { y = Transpose(x) s = ReduceSum<keepdims = 0>(x) }",
            [{"x": (1, 2, 3)}],
            id="a batch of 1 that vanishes",
        ),
        pytest.param(
            "(float[5, 3] x) => (float[3] y) <int64[1] a = {0}> { y = ReduceSum<keepdims = 0>(x, a) }",
            [{"x": (5, 3)}],
            id="no batch",
        ),
        pytest.param(
            "(float[N, 2, H, W] x) => (float[N, 2, 1, 1] y) { y = GlobalMaxPool(x) }",
            [{"x": (3, 2, 4, 5)}, {"x": (2, 2, 7, 7)}, {"x": (1, 2, 4, 5)}],
            id="a free board",
        ),
        pytest.param(
            "(float[1, 2, H, W] x) => (float[1, 2, 1, 1] y) { y = GlobalMaxPool(x) }",
            [{"x": (1, 2, 4, 5)}],
            id="a free board and a batch of 1",
        ),
    ],
)
def test_the_batch_may_lie_anywhere(api, graph, runs):
    source = model(graph) if isinstance(graph, str) else graph
    with Session(api, source) as session:
        for shapes in runs:
            compare(session, source, **{name: random(*shape) for name, shape in shapes.items()})


def test_every_type_goes_in_and_comes_out(api):
    types = ["FLOAT16", "BFLOAT16", "DOUBLE", "BOOL", *(f"{u}INT{bits}" for u in ("", "U") for bits in (8, 16, 32, 64))]
    codes = {name: getattr(TensorProto, name) for name in types}
    graph = helper.make_graph(
        [helper.make_node("Identity", [name], [name.lower()]) for name in types],
        "types",
        *([helper.make_tensor_value_info(case(n), c, ["N", 2]) for n, c in codes.items()] for case in (str, str.lower)),
    )
    inputs = {name: np.abs(random(3, 2)).astype(helper.tensor_dtype_to_np_dtype(code)) for name, code in codes.items()}
    with Session(api, helper.make_model(graph)) as session:
        for found, expected in zip(session.run([name.lower() for name in types], inputs), inputs.values(), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(("name", "code"), [("float16", TensorProto.FLOAT16), ("bfloat16", TensorProto.BFLOAT16)])
def test_short_floats_round_to_the_nearest(api, name, code):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = np.concatenate([halves, (halves[1:] + halves[:-1]) / 2, -halves * np.float32(1.0007), np.float32([65520, 1e9])])
    with Session(api, model(f"(float[N] x) => ({name}[N] y) {{ y = Cast<to = {code}>(x) }}")) as session:
        (found,) = session.run(["y"], {"x": x})
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(found, x.astype(found.dtype))


@pytest.mark.parametrize("odd", [0, 255, 256, -1, 0.5, 1e-30, 2**23, 2**31])
def test_floats_go_as_bytes_only_if_all_are_bytes(api, odd):
    x = np.ones((700, 3), np.float32)
    x[-1, -1] = odd
    with Session(api, model("(float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }")) as session:
        np.testing.assert_array_equal(session.run(["y"], {"x": x})[0], -x)


def test_overridden_dimensions_are_reported_and_enforced(api):
    pool = model("(float[batch, 2, H, W] x) => (float[batch, A, B, C] y) { y = GlobalMaxPool(x) }")
    with Session(api, pool, batch=4, H=3, W=5) as session:
        assert (session.shape("Input", 0), session.shape("Output", 0)) == ([4, 2, 3, 5], [4, 2, 1, 1])
        compare(session, pool, x=random(4, 2, 3, 5))
        with pytest.raises(Refused, match=r"x must have the shape \[4, 2, 3, 5\], not \[1, 2, 3, 5\]"):
            session.run(["y"], {"x": random(1, 2, 3, 5)})
    sequence = model("(float[1, T, 3] x) => (float[1, T, 3] y) { y = Softmax<axis = 1>(x) }")
    with Session(api, sequence, T=6) as session:
        compare(session, sequence, x=random(1, 6, 3))


def test_a_model_on_disk_may_have_external_data(api, tmp_path):
    source, path = model("(float[N, 3] x) => (float[N, 5] y) { h = MatMul(x, w) y = Add(h, b) }"), tmp_path / "é.onnx"
    source.graph.initializer.extend(
        [numpy_helper.from_array(random(3, 5), "w"), numpy_helper.from_array(random(5), "b")]
    )
    onnx.save(source, path, save_as_external_data=True, location="weights", size_threshold=0)
    with Session(api, path) as session:
        compare(session, path, x=random(2, 3))
    os.truncate(tmp_path / "weights", 70)
    with pytest.raises(Refused, match="weights: it is cut short"):
        Session(api, path)
    path.write_bytes(path.read_bytes().replace(b"weights", b"../data"))
    with pytest.raises(Refused, match="must lie in the model's folder"):
        Session(api, path)


def test_sessions_of_one_model_share_a_network_until_the_last_ends(api, server):
    def networks():
        return len(server.statistics().versions)

    def work(number):
        with Session(api, RELU, **({"batch": 2} if number % 2 else {})) as own:
            assert networks() == 1
            for session in [own, shared] * 10:
                assert (session.run(["y"], {"x": np.full((2, 3), number + 0.5, np.float32)})[0] == number + 0.5).all()

    wait_until(lambda: networks() == 0)
    with Session(api, RELU) as shared, ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    wait_until(lambda: networks() == 0)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (model("(float[N, 3] x) => (float[N, 3] y) { y = Softmax<axis = 0>(x) }"), "it mixes positions"),
        (model("(float[N, 3, 3] x) => (float[N] y) { y = Det(x) }"), "unsupported operators: Det"),
        (b"", "not an ONNX model"),
        (RELU.SerializeToString()[:30], "not an ONNX model, or is cut short"),
        (RELU.SerializeToString()[:-1], "the file is truncated"),
    ],
    ids=["mixing", "operator", "empty", "half", "nearly whole"],
)
def test_a_refused_model_gets_clpools_message(api, source, message):
    with pytest.raises(Refused, match=f"^clpool: .*{message}"):
        Session(api, source)


def test_a_bad_run_fails_alone(api):
    add, x = model("(float[N, 3] x, float[M, 3] b) => (float[N, 3] y) { y = Add(x, b) }"), random(2, 3)
    with Session(api, add) as session:
        for outputs, inputs, message in [
            (["y"], {"x": x}, "input b is missing"),
            (["y"], {"x": x, "c": x}, "no input c"),
            (["z"], {"x": x, "b": x}, "no output z"),
            (["y"], {"x": x, "b": x.astype(np.int32)}, "b must be of float, not int32"),
            (["y"], {"x": x, "b": random(3, 3)}, r"b must have the shape \[2, 3\], not \[3, 3\]"),
        ]:
            with pytest.raises(Refused, match=message):
                session.run(outputs, inputs)
        options = api.get("CreateRunOptions")
        api.check("RunOptionsSetTerminate", options)
        with pytest.raises(Refused, match="terminate"):
            session.run(["y"], {"x": x, "b": x}, options)
        compare(session, add, x=x, b=x)


def test_what_the_library_lacks_returns_a_status_that_names_the_call(api):
    for name in (name for kind, name in SLOTS if kind == "REFUSE"):
        with pytest.raises(Refused, match=f"does not support {name}$"):
            api.check(name)
    with pytest.raises(Refused, match="newer than"):
        api.check(len(SLOTS) + 100)
    with pytest.raises(Refused, match=r"CreateMemoryInfo: .* not in Cuda"):
        api.get("CreateMemoryInfo", b"Cuda", 0, 0, 0)
