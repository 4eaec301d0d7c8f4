"""`clpool serve`, `load` and `stats` as processes."""

import csv
import gzip
import os
import pty
import signal
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer

import clpool
from clpool.cli.load import load
from clpool.cli.serve import serve
from clpool.serve.settings import NetworkFile, name_networks, read_configuration
from tests.cli import command
from tests.cli.in_process import error_of
from tests.pool.helpers import assert_scaled, frozen, numbered, pids
from tests.serve.servers import ServerProcess
from tests.waiting import alive, wait_until

TINY = "builtin:go3-1x4"


def scaler_file(factor, width=4):
    helper = onnx.helper
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", width]) for name in "xy")
    weights = onnx.numpy_helper.from_array(factor * np.eye(width, dtype=np.float32), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [x], [y], [weights])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def test_a_config_file_a_watched_network_and_sigterm(tmp_path):
    weights, config = tmp_path / "net.onnx", tmp_path / "server.toml"
    weights.write_bytes(scaler_file(2))
    config.write_text(
        '[networks]\nlatest = "net.onnx"\n[pool]\ndevices = "numpy"\nmax_outstanding = 77\n'
        '[server]\nlisten = ["tcp://127.0.0.1:0"]\nwatch_interval = 0.03\n'
    )
    with (
        ServerProcess("--config", config, "--watch", CLPOOL_TOKEN="sesame") as server,
        clpool.BlockingClient(server.address, token="sesame") as pool,
    ):
        assert (list(pool.networks), pool.max_outstanding) == (["latest"], 77)
        with pytest.raises(clpool.RequestError, match="wrong"):
            clpool.BlockingClient(server.address, token="sesame2")

        for content, reason in [(scaler_file(3)[:-30], "net.onnx"), (scaler_file(3, 5), "inputs or outputs differ")]:
            weights.write_bytes(content)
            assert reason in server.expect("watched_file_refused")["reason"]
        weights.write_bytes(scaler_file(4))
        assert server.expect("network_serving")["version"] == 2
        assert_scaled(pool.forward(numbered(1)), numbered(1), 4)
        (tmp_path / "next").write_bytes(gzip.compress(scaler_file(5)))
        (tmp_path / "next").replace(weights)
        assert server.expect("network_serving")["version"] == 3

        workers = pids(pool)
        with frozen(pool):
            future = pool.submit(numbered(1))
            wait_until(lambda: pool.statistics().outstanding)
            server.process.terminate()
            server.expect("draining")
        assert_scaled(future.result(60), numbered(1), 5)
        server.expect("stopped")
        assert server.process.wait(60) == 0
        assert not any(map(alive, workers))
    assert "sesame" not in "".join(server.lines)


def test_the_console_log_keeps_a_name_on_its_line(tmp_path):
    (tmp_path / "a\n\x1b[2Jforged").write_bytes(scaler_file(2))
    arguments = [*command.COMMAND, "serve", "a\n\x1b[2Jforged", "--listen", "unix:s", "-d", "numpy"]
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        serving = next(line for line in process.stderr if "network_serving" in line)
        assert any("listening" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert "\\n\\x1b[2Jforged" in serving
    assert not (tmp_path / "s").exists()


def test_names_and_settings(tmp_path):
    assert name_networks(["lr=0.1/net.onnx"], None) == {"lr": NetworkFile("0.1/net.onnx")}
    assert name_networks(["./lr=0.1/net.onnx"], 9) == {"default": NetworkFile("./lr=0.1/net.onnx", 9)}
    assert list(name_networks(["a/maia-1500.pb.gz", TINY], None)) == ["maia-1500", "go3-1x4"]
    with pytest.raises(clpool.RequestError, match="two networks are called 'net'"):
        name_networks(["a/net.onnx", "b/net.onnx"], None)
    with pytest.raises(clpool.RequestError, match="as in NAME=my net"):
        name_networks(["my net.onnx", TINY], None)
    config = tmp_path / "server.toml"
    config.write_text('[networks]\ngo = {file = "k.gz", board = 9}\n[server]\nlisten = ["unix:s"]\nwatch = true')
    networks, server, pool = read_configuration(config, {}, {"watch": False, "http": None}, {"max_batch": 3})
    assert networks == {"go": NetworkFile(f"{tmp_path}/k.gz", 9)}
    assert (server.listen, server.watch, pool.max_batch) == ([f"unix:{tmp_path}/s"], False, 3)
    mistakes = {
        "[server]\nlisen = 1": r"in \[server\], unknown setting 'lisen'; did you mean 'listen'",
        "[server]\nlog_level = 'INFO'": "log_level cannot be 'INFO'.*'info'",
        "[pool]\nconfig = 1": "unknown setting 'config'",
        "[networks]\ngo = {path = 'k.gz'}": "'go': .*`path`",
        "": "no network",
    }
    for text, message in mistakes.items():
        config.write_text(text)
        with pytest.raises(clpool.RequestError, match=message):
            read_configuration(config, {}, {}, {})


def test_a_server_that_cannot_start_says_why_and_leaves_no_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "none.onnx: cannot read" in command.clpool("serve", "none.onnx", "--listen", "unix:s", status=1).stderr
    assert not Path("s").exists()
    assert "cannot connect to unix:" in error_of("stats", "unix:s")


@pytest.fixture(scope="module")
def address():
    with ServerProcess(TINY, "--listen", "tcp://127.0.0.1:0", "--precision", "fp32") as server:
        yield server.address


@pytest.mark.long
def test_load_from_several_processes_at_a_fixed_rate(address):
    before = command.clpool_json("stats", address)["rows"]
    options = ["--rate", 200, "--seconds", 0.5, "--rows", 3, "--processes", 2, "--connections", 5, "--check", TINY]
    (report,) = command.clpool_json("load", address, *options)["results"]
    assert (report["requests"], report["answered"]) == (100, 100)
    assert 0 < report["p50"] <= report["p99"] <= report["max"]
    assert command.clpool_json("stats", address)["rows"] - before == 303  # one request tries the plan first


@pytest.mark.long
def test_load_with_a_thousand_connections(address):
    options = ["--concurrency", 1000, "--connections", 1000, "--seconds", 0.3, "--check", TINY]
    (report,) = command.clpool_json("load", address, *options)["results"]
    assert report["answered"] == report["requests"] > 0


@pytest.mark.parametrize("options", [[], ["--processes", 2, "--connections", 3], None], ids=["one", "many", "embedded"])
@pytest.mark.long
def test_load_from_threads_that_wait(address, options):
    target = [TINY, "-d", "numpy"] if options is None else [address, *options]
    (report,) = command.clpool_json("load", *target, "--threads", "--seconds", 0.3, "--check", TINY)["results"]
    assert report["answered"] == report["requests"] > 0


def test_load_notices_wrong_answers(address):
    done = command.clpool("load", address, "--seconds", 0.1, "--check", "builtin:go3-2x4", status=1)
    assert "wrong" in done.stdout
    assert "from the reference" in done.stderr


def test_mistakes_on_the_command_line_are_named(address):
    with pytest.raises(clpool.RequestError, match="expected an address like"):
        load(address.removeprefix("tcp://"))
    with pytest.raises(clpool.RequestError, match=r"but 'default' has {'planes': \[18, 3, 3\]"):
        load(address, check="builtin:go5-0x2")
    with pytest.raises(typer.BadParameter, match="no request is due"):
        load(address, rate=0.1)
    with pytest.raises(typer.BadParameter, match="--threads"):
        load(address, rate=10, threads=True)
    with pytest.raises(typer.BadParameter, match="give `board`"):
        serve(config=Path("server.toml"), board="9")


def test_a_sweep_of_an_embedded_pool_gives_a_knee_a_table_and_a_plot(tmp_path):
    files = ["--csv", tmp_path / "out.csv", "--plot", tmp_path / "out.png"]
    found = command.clpool_json("load", TINY, "-d", "numpy", "--sweep", "--concurrency", 4, "--seconds", 0.1, *files)
    rates = {report["concurrency"]: report["requests_per_second"] for report in found["results"]}
    assert found["knee"] == min(count for count in (1, 2, 4) if rates[count] >= 0.9 * max(rates.values()))
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert {int(row["concurrency"]): float(row["requests_per_second"]) for row in rows} == rates
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_stats_is_live_on_a_terminal(address):
    assert "default (version 1)" in command.clpool("stats", address).stdout
    ours, theirs = pty.openpty()
    arguments = [*command.COMMAND, "stats", address, "--interval", "0.02"]
    with subprocess.Popen(arguments, stdout=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        shown = b""
        while shown.count(b"limited by") < 3:
            shown += os.read(ours, 4096)
        assert process.poll() is None
        process.kill()
    os.close(ours)
    os.close(theirs)
