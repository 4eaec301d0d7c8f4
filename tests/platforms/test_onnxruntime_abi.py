"""The library's own declarations against ONNX Runtime's header, which CI's `onnxruntime` job fetches."""

import os
import re
import subprocess

import pytest

from clpool.onnxruntime.build import SOURCES
from tests.clients.ort_api import SLOTS

pytestmark = pytest.mark.skipif("CLPOOL_TEST_ORT_HEADERS" not in os.environ, reason="needs ONNX Runtime's headers")


def compile_with_real_header(text, *flags):
    command = ["cc", "-D_GNU_SOURCE", f"-I{os.environ['CLPOOL_TEST_ORT_HEADERS']}", f"-I{SOURCES}", *flags, "-xc", "-"]
    source = f'#include <stddef.h>\n#include "onnxruntime_c_api.h"\n{text}'
    return subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout


def assert_in_c(facts, prelude=""):
    asserts = "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts)
    compile_with_real_header(f"{prelude}\n{asserts}", "-fsyntax-only", "-Werror")


@pytest.fixture(scope="module")
def real_slots():
    """What each returns, its name and its parameters. The library may know of later ones."""
    table = compile_with_real_header("", "-E", "-P").split("struct OrtApi {")[1].split("};")[0]
    texts = [" ".join(text.split()) for text in table.split(";")[:-1]]
    assert 400 < len(texts) <= len(SLOTS)
    return [re.search(r"(\w+ ?\*?) ?\( ?\* ?(\w+)\) ?\(([^)]*)", text).groups() for text in texts]


def test_each_slot_has_its_place_and_each_function_its_type(real_slots):
    places = [f"offsetof(OrtApi, {name}) == 8 * {index}" for index, (_, name) in enumerate(SLOTS[: len(real_slots)])]
    same = "__builtin_types_compatible_p(__typeof__(((OrtApi *)0)->{0}), __typeof__(&{0}))"
    types = [same.format(name) for kind, name in SLOTS if kind == "OWN"]
    assert_in_c([*places, *types, "sizeof(OrtApi) <= sizeof api"], '#undef _GNU_SOURCE\n#include "library.c"')


def test_the_slots_that_share_a_function_return_what_it_does(real_slots):
    for (kind, name), (returned, real_name, parameters) in zip(SLOTS, real_slots, strict=False):
        assert name == real_name
        assert kind == "OWN" or returned.startswith("OrtStatus") == (kind != "NOTHING"), name
        assert kind != "EMPTY" or re.fullmatch(r" ?\w+\*\* out", parameters), name
        assert kind not in ("ACCEPT", "NOTHING") or "** out" not in parameters, name


def test_constants_and_structures_are_the_real_ones():
    text = (SOURCES / "abi.h").read_text("utf-8")
    constants = [f"{name} == {value}" for name, value in re.findall(r"(\w+) = (-?\d+)", text)]
    members = [
        f"offsetof({structure}, {member}) == 8 * {index}"
        for structure, body in re.findall(r"^struct (\w+) {(.*?)}", text, re.M | re.S)
        for index, member in enumerate(re.findall(r"^ .*?(\w+)(?:;|\)\()", body, re.M))
    ]
    assert (len(constants), len(members)) == (30, 9)
    assert_in_c([*constants, *members])
