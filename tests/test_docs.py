"""The manual's programs run as written, but with a smaller network, whose kernels build sooner."""

import importlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from clpool.cli.app import app
from clpool.formats import katago, protobuf, stream
from clpool.network import graph, load_options
from tests.cli import command
from tests.manual import code_blocks
from tests.serve.servers import ServerProcess

ROOT = Path(__file__).resolve().parents[1]
POSIX = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX system")

OUTPUTS = {
    "pool": r"100 requests in \d+ batches\n100 results\n100 \(1,\)\n\['policy', .*\nversion 2\n1 hit\n\(4, 82\)\n",
    "slow": r".+ kernels, fp\d\d\n[\d,]+ positions a second, in batches of 1\nlimited by \w+\n",
    "devices": r"(.+\n){2,}",
    "settings": r"1024\n",
    "reliability": r"\(500, 1858\)\n",
}
RUN_ELSEWHERE = {
    "deploy": "engines/test_ray_serve.py",
    "engines": "games/test_docs.py",
    "extending": "kernels/test_new_target.py",
    "games": "games/test_docs.py",
    "networks": "formats/test_load_options.py",
    "pytorch": "modules/test_from_torch.py",
}


def blocks(page, language):
    return [re.sub(r"builtin:chess-\d+x\d+", command.NET, block) for block in code_blocks(f"{page}.md", language)]


def python(*programs):
    Path("example.py").write_text("\n".join(programs), "utf-8")
    done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def serving(line, *more):
    program, verb, *arguments = shlex.split(line)
    assert (program, verb) == ("clpool", "serve")
    return ServerProcess(*arguments, *more, "--device", "numpy")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_page_with_a_program_has_a_test():
    pages = {page.stem for page in (ROOT / "docs").glob("*.md") if blocks(page.stem, "python")}
    assert pages == {*OUTPUTS, *RUN_ELSEWHERE, "serve", "http"}
    for page, file in RUN_ELSEWHERE.items():
        assert f"{page}.md" in (ROOT / "tests" / file).read_text("utf-8")


def test_every_option_has_help_and_the_manual_uses_no_other():
    group = typer.main.get_command(app)
    options = [option for command in (group, *group.commands.values()) for option in command.params]
    assert [option.name for option in options if not option.help] == []
    text = "".join(page.read_text("utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    used = {name for line in re.findall(r"\bclpool [a-z]+ [^`#\n]*", text) for name in re.findall(r" (--[-\w]+)", line)}
    assert "--listen" in used
    assert used <= {name for option in options for name in option.opts} | {"--help"}


def test_every_public_name_is_in_the_api_reference():
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "api").glob("*.md"))
    modules = map(importlib.import_module, ["clpool", "clpool.games", "clpool.games.chess", "clpool.games.go"])
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert public - set(re.findall(r"^::: (\S+)", text, re.MULTILINE)) == {"clpool.games.chess.Board"}  # python-chess's


def test_the_c_reference_has_the_whole_of_the_headers_first_comment():
    ((file, last),) = re.findall(r'--8<-- "(\S+):1:(\d+)"', (ROOT / "docs" / "api" / "c.md").read_text("utf-8"))
    assert (ROOT / file).read_text("utf-8").splitlines().index(" */") + 1 == int(last)


def test_the_limits_of_network_files_are_the_readers():
    text = (ROOT / "docs" / "networks.md").read_text("utf-8").partition("## Limits")[2]
    assert re.findall(r"\| ([^|]+) \|$", text, re.MULTILINE)[2:] == [
        f"{stream.MAX_BYTES >> 30} GiB",
        f"{protobuf.MAX_MESSAGE_BYTES + 1 >> 30} GiB",
        f"2^{graph.MAX_ELEMENTS.bit_length() - 1} elements",
        f"2^{graph.MAX_WEIGHTS.bit_length() - 1} elements",
        f"{graph.MAX_BLOCKS:,}",
        f"{katago.MAX_NESTING}",
        f"2 to {load_options.MAX_BOARD}",
        f"{stream.MAX_GAP >> 20} MiB",
    ]


@pytest.mark.parametrize("page", [pytest.param(x, marks=POSIX) if x == "reliability" else x for x in OUTPUTS])
def test_a_pages_programs_run_one_after_another(page):
    Path("clpool.toml").write_text(blocks("settings", "toml")[0], "utf-8")
    assert re.fullmatch(OUTPUTS[page], output := python(*blocks(page, "python"))), output


def test_the_readme_embeds_a_pool():
    assert python(blocks("../README", "python")[-1]) == "(1858,)\n"


def test_the_figures_are_those_of_the_benchmarks_files():
    figures = runpy.run_path(str(ROOT / "scripts" / "bench" / "figures.py"))
    for page in figures["PAGES"]:
        assert figures["filled"](page) == page.read_text("utf-8"), "run scripts/bench/figures.py"


def test_many_processes():
    workers, *clients = blocks("serve", "python")
    assert python(workers) == "320 positions\n"
    with serving(blocks("serve", "sh")[0]):
        assert python(*clients) == "(1858,)\n"


def test_http():
    with serving(blocks("http", "sh")[0].replace(":8000", ":0")) as server:
        (host,) = re.findall(r"127\.0\.0\.1:\d+", " ".join(server.addresses))
        output = python(*[program.replace("127.0.0.1:8000", host) for program in blocks("http", "python")])
    assert "'name': 'value', 'datatype': 'FP32', 'shape': [1, 1]" in output


@POSIX
@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_the_threaded_engine():
    shutil.copy(ROOT / "clients" / "c" / "clpool.h", ".")
    Path("engine.cpp").write_text(blocks("cpp", "cpp")[0], "utf-8")
    serve, build_and_run = blocks("cpp", "sh")[0].splitlines()
    with serving(serve):
        assert subprocess.check_output(["sh", "-ec", build_and_run], text=True, timeout=300) == "640 visits\n"
