"""NVIDIA's persistent kernel: what its ops wait for, what memory they share, and what they compute."""

import numpy as np
import pytest

import clpool
from clpool.compiler.compile import Compiler
from clpool.compiler.persistent import Dependencies, interleave
from clpool.compiler.targets.nvidia.capabilities import Card
from clpool.compiler.targets.nvidia.ranking import Limits, candidates
from clpool.compiler.targets.nvidia.retarget import retarget
from clpool.compiler.targets.nvidia.tiles import Layer
from clpool.device.tuning import database
from clpool.network import layers
from clpool.network.reductions import Attention, Normalize
from clpool.network.windows import Window
from tests.compiler.test_plans import HOPPER, launched_as, launches, plan_of
from tests.kernels.cases import Sheet, sheet, tower
from tests.runtimes import Target, assert_close, run_on, runtime_for


def encoder(s, width=128, heads=4, count=2):
    """Post-norm layers on 64 tokens, with an attention bias that a small network makes."""

    def norm(x):
        return layers.add(
            layers.mul(Normalize((x.rank - 1,), 1e-5, True)(x), s.weights(x.shape[-1])), s.weights(x.shape[-1])
        )

    x = s.dense(s.input(64, 20), width)
    for _ in range(count):
        q, k, v = (layers.transpose(layers.reshape(s.dense(x, width), 64, heads, -1), 1, 0, 2) for _ in range(3))
        summary = norm(layers.apply("silu", s.dense(layers.reshape(s.dense(x, 24), -1), 40 * heads)))
        bias = layers.reshape(s.dense(layers.reshape(summary, heads, 40), 4096), heads, 64, 64)
        mixed = layers.reshape(layers.transpose(Attention(0.05)(q, k, v, bias), 1, 0, 2), 64, width)
        x = norm(layers.add(x, s.dense(mixed, width)))
        x = norm(layers.add(x, s.dense(layers.apply("mish", s.dense(x, 1000)), width)))
    s["y"] = s.dense(x, 3)


def norms(s):
    for m, n in ((1, 8192), (5, 2048), (70, 24), (9, 1000)):
        s[f"{m} x {n}"] = Normalize((1,), 1e-5, center=m != 5)(s.input(m, n))


def inverted_residuals(s):
    x = s.conv(s.input(5, 13, 13), 64)
    for size in (3, 5):
        y = layers.apply("relu", s.conv(x, 264, (1, 1)))
        x = layers.add(x, s.conv(layers.apply("relu", s.conv(y, 264, (size, size), groups=264)), 64, (1, 1)))
    s["y"] = s.conv(x, 2, (1, 1))


@pytest.mark.parametrize("fill", [encoder, tower])
def test_buffers_share_memory_only_in_an_order_that_the_waits_enforce(fill):
    ops = Compiler(sheet(fill).network()._graph, HOPPER, "fp16")._lowered.ops
    reads = {op: op.reads() for op in ops}
    ops = interleave(ops, reads)
    dependencies, before = Dependencies(ops, reads), []
    for waits in dependencies.waits:
        before.append(set(waits).union(*(before[wait] for wait in waits)))
    writers = {buffer: number for number, op in enumerate(ops) for buffer in op.writes() if buffer.role == "temporary"}
    assert all(
        writers[buffer] in before[number] for number, op in enumerate(ops) for buffer in reads[op] if buffer in writers
    )
    offsets, span = dependencies.pack(writers, 7)
    assert span < 7 * sum(buffer.bytes for buffer in writers)
    for old, new in ((a, b) for a in writers for b in writers if writers[a] < writers[b]):
        if offsets[old] < offsets[new] + 7 * new.bytes and offsets[new] < offsets[old] + 7 * old.bytes:
            assert (offsets[old], old.bytes) == (offsets[new], new.bytes)
            users = {writers[old], *(number for number, op in enumerate(ops) if old in reads[op])}
            assert users <= before[writers[new]] | {writers[new]}


def test_a_transformer_is_one_launch_at_a_small_batch():
    (launch,) = launches(sheet(encoder).network(), HOPPER, 8)
    assert "4 x norm 128" in launch.label
    assert launch.groups(1) <= launch.groups(8) == launch.max_groups


def test_among_many_batches_a_small_one_gives_up_its_waiting_work_groups_and_a_large_one_keeps_all():
    (launch,) = launches(clpool.load("builtin:chess-6x256"), HOPPER, 32)
    assert 0 < launch.groups_among(8, 8) <= launch.groups_among(8, 3) < launch.groups(8)
    assert 8 * launch.groups_among(8, 8) <= 2 * launch.max_groups
    assert launch.groups_among(32, 8) > 0.9 * launch.groups(32)


@pytest.mark.parametrize("target", [Target("pocl", "cpu"), Target("gpu", "nvidia")], ids=str)
def test_many_batches_at_once_get_their_own_results_on_tensor_cores_or_a_cpu(target):
    runtime, precision = runtime_for(target), "fp16" if target.kernels == "nvidia" else "fp32"
    net = clpool.load("builtin:chess-2x256" if precision == "fp16" else "builtin:chess-1x16")
    loaded = runtime.load(net._graph, precision, 32 if precision == "fp16" else 8, target.kernels)
    executors, planes = [loaded.executor(queue) for queue in range(8)], net.sample_inputs(16)["planes"]
    expected = net.reference(planes)["policy"]
    executors[0].warm_up()
    for rows in 1, 5, 8:
        results = [{name: np.empty((rows, *y.shape), y.dtype) for name, y in net.outputs.items()} for _ in executors]
        for first, executor in enumerate(executors):
            executor.start([planes[first : first + rows]], list(results[first].values()))
        for executor in executors:
            executor.wait()
        for first, result in enumerate(results):
            assert_close(result, {"policy": expected[first : first + rows]}, precision)
    for executor in executors:
        executor.close()


def test_a_depthwise_convolution_is_cut_into_few_tasks():
    net = sheet(inverted_residuals).network()
    (launch,) = plan_of(net, HOPPER, 256, **launched_as("persistent", net, HOPPER, 256)).schedules[0].launches
    assert max(work.groups(256) for work in launch.work) <= 20 * launch.max_groups


def test_hidden_ptx_is_uncovered():
    ptx = b".target sm_90\n.entry run()\n.reqntid 256, 1, 1\n{\n//@@occupancy 2\n//@@wgmma.fence;\n}"
    assert retarget(ptx) == b".target sm_90a\n.entry run()\n.reqntid 256, 1, 1\n.minnctapersm 2\n{\n\nwgmma.fence;\n}"
    assert retarget(b"\x7fELF") == b"\x7fELF"


OUTLINED = b""".func stage0(
	.param .b64 stage0_param_0
)
{
	.reg .b32 %r<2>;
	ld.param.u32 %r1, [stage0_param_0];
{
}
	// end inline asm
	ret;

}
	// .globl run
.entry run()
{
	exit; //@@first build
	{ // callseq 0, 0
	.param .b64 param0;
	st.param.b64 [param0+0], %rd7;
	call.uni
	stage0,
	(
	param0
	);
	} // callseq 0
}
"""


def test_stages_are_inlined_in_the_ptx():
    assert b" ".join(retarget(OUTLINED).split()) == (
        b"// .globl run .entry run() { { .reg .b64 %argument0; mov.b64 %argument0, %rd7; { .reg .b32 %r<2>;"
        b" cvt.u32.u32 %r1, %argument0; { } // end inline asm bra.uni $after_call0; }} $after_call0: }"
    )


@pytest.mark.parametrize(
    "change", [(b"_param_0];", b"_param_0+4];"), (b"callseq", b"call"), (b".func", b".weak .func")]
)
def test_ptx_in_an_unknown_form_keeps_its_calls(change):
    ptx = OUTLINED.replace(*change)
    assert retarget(ptx) == ptx.replace(b"exit; //@@first build", b"")


def trunk_and_heads(s):
    x = s.conv(s.input(5, 9, 9), 160)
    for _ in range(8):
        x = layers.add(x, layers.apply("relu", s.conv(x, 160)))
    for width in range(1, 13):
        s[f"head {width}"] = s.conv(x, width, (1, 1))


@pytest.mark.parametrize("device", [None, "gpu"])
def test_a_large_networks_persistent_kernel_is_cut_round_its_trunk(monkeypatch, device):
    monkeypatch.setattr("clpool.compiler.schedule._FLOPS_TO_CUT", 0)
    cases, target = sheet(trunk_and_heads), Target("gpu", "nvidia")
    net, inputs, caps = cases.network(), cases.draw(3), runtime_for(target).caps if device else HOPPER
    tuning = launched_as("persistent", net, caps, 4)
    _, trunk, heads = plan_of(net, caps, 4, **tuning).schedules[-1].launches
    assert ("8 x conv3x3" in trunk.label, "conv1x1" in trunk.label, "conv3x3" in heads.label) == (True, False, False)
    if device:
        assert_close(run_on(target, net, inputs, "fp16", limit=4, tuning=tuning), net.reference(inputs), "fp16")


@pytest.mark.parametrize(
    "strategy", ["persistent, 128", "persistent, 256 threads, 2", "persistent, 384", "small steps"]
)
@pytest.mark.parametrize("fill", [encoder, norms, tower, inverted_residuals])
def test_each_launch_strategy_on_tensor_cores(fill, strategy):
    target, cases = Target("gpu", "nvidia"), sheet(fill)
    net, few = cases.network(), cases.draw(5)
    tuning = launched_as(strategy, net, runtime_for(target).caps, 128)
    inputs, expected = (
        {name: np.resize(x, (101, *x.shape[1:])) for name, x in arrays.items()} for arrays in (few, net.reference(few))
    )
    assert_close(run_on(target, net, inputs, "fp16", limit=128, tuning=tuning), expected, "fp16")


@pytest.mark.parametrize(
    ("name", "limit", "strategy"),
    [
        ("go-6x96", 256, "all steps"),
        ("go-6x96", 32, "persistent, 256 threads, 1 of 2"),
        ("chess-6x64", 1, "persistent, 128"),
        ("chess-6x64", 64, "all steps"),
        ("chess-20x256", 32, "persistent, 128 threads, 1 of 2"),
        ("go-20x256", 1, "persistent, 128 threads, 1 of 2"),
        ("go-20x256", 256, "small steps"),
    ],
)
def test_the_cost_model_picks_what_was_measured_to_be_fastest(name, limit, strategy):
    choices = plan_of(clpool.load(f"builtin:{name}"), HOPPER, limit).choices
    assert next(names[0] for key, names in choices.items() if "launches" in key).startswith(strategy)


@pytest.mark.parametrize(("activations", "widest"), [(0, 192), (2, 96), (12, 64)])
def test_a_persistent_kernel_gets_no_large_tile_with_a_long_epilogue(activations, widest):
    layer, card = Layer((19, 19), Window((1, 1)), 192, 384, instructions=5 + 10 * activations), Card(132, True, 4096)
    persistent, alone = (candidates(layer, 96, card, Limits(200 << 10, threads), False) for threads in (256, None))
    assert [max(way.tile.sums for way in ways) for ways in (persistent, alone)] == [widest, 192]


def test_shipped_tunings_name_candidates_that_the_compiler_offers():
    shipped = database.shipped(database.Key("NVIDIA H200", "nvidia", "fp16", "", ""))
    s = Sheet()
    s["y"] = s.dense(s.input(64, 256), 1024)
    nested = Sheet()
    nested["y"] = nested.conv(nested.conv(nested.conv(nested.input(192, 19, 19), 192), 384, (1, 1)), 192, (1, 1))
    offered = {
        **plan_of(nested.network(), HOPPER, 64).choices,
        **plan_of(sheet(encoder, 1024, 32, 1).network(), HOPPER, 128).choices,
        **plan_of(s.network(), HOPPER, 128).choices,
    }
    assert shipped
    assert all(name in offered[key] for key, name in shipped.items())
