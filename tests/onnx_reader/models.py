"""Builds small ONNX models in a few lines, and runs them in ONNX Runtime."""

import math
from functools import partial

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from clpool.formats.onnx import read_onnx
from clpool.network.accuracy import TOLERANCE, worst_error


class Model:
    """`m.Relu(x)` adds a node and returns its output's name. Operands that are not names become initializers."""

    def __init__(self, opset=17, batch="N"):
        self.opset, self.batch = opset, batch
        self.nodes, self.inputs, self.initializers, self.functions = [], [], [], []
        self.rng = np.random.default_rng(0)

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.node, op_type)

    def input(self, *shape, dtype=np.float32, batch_axis=0):
        name, code = f"input{len(self.inputs)}", helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        dims = [*shape[:batch_axis], self.batch, *shape[batch_axis:]]
        self.inputs.append(helper.make_tensor_value_info(name, code, dims))
        return name

    def stored(self, value, name=None):
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, name or f"stored{len(self.initializers)}"))
        return self.initializers[-1].name

    def random(self, *shape):
        return (self.rng.standard_normal(shape) / math.prod(shape) ** 0.25).astype(np.float32)

    def node(self, op_type, *operands, name=None, outputs=1, **attributes):
        name = name or f"{op_type.lower()}{len(self.nodes)}"
        results = [name, *(f"{name}.{i}" for i in range(1, outputs))]
        inputs = [x if isinstance(x, str) else self.stored(x) for x in operands]
        self.nodes.append(helper.make_node(op_type, inputs, results, name, **attributes))
        return results if outputs > 1 else name

    def dense(self, x, inputs, outputs):
        return self.Add(self.MatMul(x, self.random(inputs, outputs)), self.random(outputs))

    def size(self, x, axis=0):
        """One extent of a tensor, as a list of one, the way that exporters find it."""
        return self.Gather(self.Shape(x), [axis])

    def shape(self, *extents):
        return self.Concat(*(n if isinstance(n, str) else [n] for n in extents), axis=0)

    def proto(self, *outputs):
        infos = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, infos, self.initializers)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("local", 1)]
        return helper.make_model(graph, opset_imports=opsets, functions=self.functions, ir_version=10)

    def read(self, *outputs):
        return read(self.proto(*outputs))


def read(proto, folder=None):
    return read_onnx(proto.SerializeToString(), folder and [folder], "test")


def random_inputs(net, rows, seed=0):
    rng = np.random.default_rng(seed)
    draw = {"f": rng.standard_normal, "b": lambda shape: rng.random(shape) < 0.3}
    return {
        name: draw.get(spec.dtype.kind, partial(rng.integers, 0, 4))((rows, *spec.shape)).astype(spec.dtype)
        for name, spec in net.inputs.items()
    }


def onnx_runtime(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return dict(zip((output.name for output in proto.graph.output), session.run(None, inputs), strict=True))


def assert_close(actual, expected, precision="fp32"):
    assert {name: a.shape for name, a in actual.items()} == {name: a.shape for name, a in expected.items()}
    error, name = worst_error(actual, expected, precision)
    assert error <= TOLERANCE[precision], name


def assert_matches_onnx_runtime(proto, rows=3):
    net = read(proto)
    inputs = random_inputs(net, rows)
    assert_close(net.reference(inputs), onnx_runtime(proto, inputs))
    return net
