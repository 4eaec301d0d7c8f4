"""The walk-through in docs/extending.md gives a target that works."""

from clpool.compiler import compile as compiling
from clpool.compiler import function
from clpool.network.graph import FLOAT
from tests.kernels.cases import Sheet
from tests.manual import code_blocks
from tests.runtimes import Target, assert_close, run_on


def test_the_documented_target_matches_the_reference(monkeypatch):
    template, source = code_blocks("extending.md", "c")[-1], code_blocks("extending.md")[-1]
    exec(source, names := {})
    read, used = function.kernel_text, []

    def kernel_text(name):
        used.append(name)
        return template if name == "naive/gemm.cl" else read(name)

    monkeypatch.setattr(function, "kernel_text", kernel_text)
    monkeypatch.setattr(compiling, "choose_target", lambda caps, *_: names["Naive"](caps, FLOAT, False))
    s = Sheet()
    s["conv"], s["dense"] = s.conv(s.input(3, 5, 4), 6), s.dense(s.input(7, 20), 9)
    net, inputs = s.network(), s.draw(3)
    assert_close(run_on(Target("pocl"), net, inputs), net.reference(inputs))
    assert "naive/gemm.cl" in used
