"""Makes altered network files of every format, and reads them in a process with caps on its memory and time."""

import contextlib
import copy
import gzip
import logging
import multiprocessing
import random
import re
import signal
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx

import clpool
from clpool.formats.onnx.values import work
from clpool.network.indices import MarkingReference
from tests.formats.katago_file import KataGoFile
from tests.formats.lc0_file import MAGIC, Lc0File, encode
from tests.formats.lc0_transformer_file import TransformerFile
from tests.formats.leela_zero_file import LeelaZeroFile
from tests.onnx_reader.alterations import NUMBERS, alter_list, alter_structure
from tests.onnx_reader.exports import EXPORTS
from tests.onnx_reader.models import random_inputs
from tests.onnx_reader.node_cases import batch_model, cases, excluded

MEMORY_BYTES = 256 << 20
"""Of address space, beyond what the process has once it has imported the readers."""
CPU_SECONDS = 5
"""For each file."""

_MOST_WORK = 3e6  # a larger network is loaded but not run
_BLOCKS = [["gpool", {"rope": "learned"}], "ffn", {"rope": "fixed"}]
_DATA_FILE = "weights.data"


def alter_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        # Most of a file is weights, which have no structure to break.
        at = (
            rng.randrange(len(data))
            if rng.random() < 0.2
            else rng.randrange(-min(len(data), 400), min(len(data), 4000))
        )
        match rng.randrange(8):
            case 0:
                del data[at : at + rng.randint(1, 8)]
            case 1:
                data[at] = rng.randrange(256)
            case _:
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


@cache
def _words(data):
    """The sizes, options and names in a text file, or else its first and last numbers on each line."""
    found = [word.span() for word in re.finditer(rb"(?<!\S)(\d+|[a-z_]{4,})(?!\S)", data)]
    return found if len(found) > 9 else [word.span() for word in re.finditer(rb"(?m)^\S+|\S+$", data)]


def alter_words(rng, data):
    spans = _words(data)
    for start, end in sorted(rng.sample(spans, rng.randint(1, 2)), reverse=True):
        other = data[slice(*rng.choice(spans))]
        data = data[:start] + rng.choice([b"%d" % rng.choice(NUMBERS), other, other, b"", b"nan", b"\n"]) + data[end:]
    return data


def alter_fields(rng, fields):
    """An Lc0 file with one field changed, dropped or repeated, or replaced by its neighbour."""
    message = fields = copy.deepcopy(fields)
    while True:
        number = rng.choice(list(message))
        value = inner = message[number]
        if isinstance(value, list) and value:
            inner = rng.choice(value)
        if not (isinstance(inner, dict) and inner) or rng.random() < 0.15:
            break
        message = inner
    if rng.random() < 0.3:
        message[number] = rng.choice([[], [inner] * rng.choice([2, 50]), rng.choice(list(message.values()))])
    elif isinstance(value, list) and value:
        alter_list(rng, value, value)
    elif isinstance(value, bytes):
        message[number] = rng.choice([value[: len(value) // 2], value[:-1], value[:2], value * 2, b"\xff" * len(value)])
    elif isinstance(value, float):
        message[number] = rng.choice([0.0, -1e38, 1e38, np.inf, np.nan])
    else:
        message[number] = rng.choice(NUMBERS) % 2**64
    return MAGIC + encode(fields)


def _single_nodes(_):
    by_operator = {}
    for case in cases().values():
        if not excluded(case.name) and sum(a.size for a in case.inputs.values()) < 5000:
            by_operator.setdefault(case.operator, []).append(case)
    groups = list(by_operator.values())
    return lambda rng: alter_structure(rng, batch_model(rng.choice(rng.choice(groups)), rng.choice(["N", 1, None]))[0])


def _external_data(folder):
    model = EXPORTS[0]("N")
    (folder / _DATA_FILE).unlink(missing_ok=True)
    onnx.save(model, folder / "original", save_as_external_data=True, location=_DATA_FILE, size_threshold=0)
    return partial(alter_structure, original=model)


def _one_of(originals, *alterations):
    return lambda rng: rng.choice(alterations)(rng, rng.choice(originals))


def _katago_files():
    katago = KataGoFile(17, _BLOCKS, tip="board", metadata=True), KataGoFile(14, ["gpool"], binary=False), KataGoFile(8)
    return [file.data for file in katago]


def _lc0_files():
    towers = (Lc0File(policy, moves_left=True) for policy in ("convolution", "attention"))
    return [*towers, TransformerFile(), TransformerFile(dense=True, many_heads=True, policy_encoders=1)]


KINDS = {
    "katago": lambda _: _one_of(_katago_files(), alter_words, alter_words, alter_bytes),
    "leela-zero": lambda _: _one_of([LeelaZeroFile(side=3).data], alter_words, alter_bytes),
    "lc0-bytes": lambda _: _one_of([file.data for file in _lc0_files()], alter_bytes),
    "lc0-fields": lambda _: _one_of([file.fields for file in _lc0_files()], alter_fields),
    "gzip": lambda _: _one_of([gzip.compress(data, mtime=0) for data in _katago_files()], alter_bytes),
    "onnx-bytes": lambda _: _one_of([export("N").SerializeToString() for export in EXPORTS], alter_bytes),
    "onnx-graphs": lambda _: _one_of([export(n) for export in EXPORTS for n in ("N", 1, 2)], alter_structure),
    "onnx-nodes": _single_nodes,
    "onnx-external-data": _external_data,
}
"""Each takes the folder that the files will be in, and returns a function from a `random.Random` to a file's bytes."""


def _set_caps():
    import resource

    def out_of_time(*_):
        raise RuntimeError(f"more than {CPU_SECONDS} s")

    logging.disable()
    np.ones((256, 256)) @ np.ones((256, 256))  # BLAS takes its buffers now
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    signal.signal(signal.SIGPROF, out_of_time)


def _read(path):
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        try:
            net = clpool.load(path)
        except clpool.NetworkError as error:
            readable = str(error).startswith(f"{path}: ") and len(str(error)) < 5000
            return "refused" if readable else f"a message without the file's name, or too long: {error!s:.300}"
        assert all(np.isfinite(array).all() for array in net.weights.values())
        if sum(work(y) for y in net._graph.outputs.values()) + sum(x.size for x in net.inputs.values()) < _MOST_WORK:
            results = MarkingReference(net)(random_inputs(net, 2))
            assert all(results[name].shape == (2, *spec.shape) for name, spec in net.outputs.items())
        return "loaded"
    except Exception:
        return traceback.format_exc(limit=-6)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@contextlib.contextmanager
def capped_reader():
    """A function that says of a path "loaded" or "refused", or gives the traceback of anything else."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_caps) as worker:
        yield lambda path: worker.submit(_read, path).result()


def fuzz(read, make, folder, seeds):
    """How many files were loaded and how many refused, and what went wrong with the others, which stay in `folder`."""
    counts, failures = Counter(), {}
    for seed in seeds:
        (path := folder / f"seed-{seed}").write_bytes(make(random.Random(seed)))
        if (outcome := read(path)) in ("loaded", "refused"):
            counts[outcome] += 1
            path.unlink()
        else:
            failures[str(path)] = outcome
    return counts, failures
