"""`clpool run`."""

import io
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from clpool.cli import options
from clpool.cli.output import progress, show, show_json, table
from clpool.cli.paths import check_writable, is_stream, writing
from clpool.errors import RequestError
from clpool.files import write_atomically
from clpool.formats import load
from clpool.network.arrays import check_inputs
from clpool.network.graph import Array
from clpool.pool.blocking import BlockingPool

_STEPS = 20
_LEAST_ROWS = 1024  # in a step: enough to keep the devices busy


def run(
    net: options.Net,
    inputs: Annotated[
        Path, typer.Argument(metavar="IN.npz", help="An .npz file with an array for each input, or an .npy file.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.npz", help="Write the outputs to this file.")],
    board: options.Board = None,
    outputs: options.Outputs = None,
    shapes: options.Shapes = None,
    devices: options.Devices = None,
    precision: options.Precision = None,
    kernels: options.Kernels = None,
    max_batch: options.MaxBatch = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Evaluate the positions in a NumPy file.

    The first axis of each array counts positions, and may be left out for a single one. The output file gets an array
    for each output, and is replaced only if the run succeeds. The JSON has the number of `positions`, and the `shape`
    and `dtype` of each of the `outputs`.
    """
    check_writable(output)
    network = load(net, **options.load_arguments(board, outputs, shapes))
    arrays, rows, single = check_inputs(network.inputs, _read_arrays(inputs))
    for source in (inputs, Path(net)):
        if output.exists() and source.exists() and output.samefile(source):
            raise RequestError(f"the outputs would replace {source}; give -o another file")
    results = {name: np.empty((rows, *spec.shape), spec.dtype) for name, spec in network.outputs.items()}
    stride = max(_LEAST_ROWS, -(-rows // _STEPS))
    with (
        progress("Building kernels", -(-rows // stride)) as step,
        BlockingPool(network, **options.pool_options(devices, precision, kernels, max_batch, config)) as pool,
    ):
        for first in range(0, rows, stride):
            step(f"Evaluating from position {first + 1:,} of {rows:,}")
            piece = {name: x[first : first + stride] for name, x in zip(network.inputs, arrays, strict=True)}
            for name, y in pool.forward(piece).items():
                results[name][first : first + stride] = y
    if single:
        results = {name: y[0, ...] for name, y in results.items()}
    with writing(output):
        if is_stream(output):
            output.write_bytes(_archive(results))
        else:
            write_atomically(Path(os.path.realpath(output)), _archive(results))
    if as_json:
        written = {name: {"shape": y.shape, "dtype": y.dtype.name} for name, y in results.items()}
        show_json({"positions": rows, "outputs": written})
    else:
        show(table(["output", "type", "shape"], [(name, y.dtype, list(y.shape)) for name, y in results.items()]))


def _read_arrays(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not file.peek().startswith((b"PK", np.lib.format.MAGIC_PREFIX)):
                raise ValueError("it is neither an .npz nor an .npy file")
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise RequestError(f"{path}: cannot read the inputs: {error.strerror or error}") from None
    except Exception as error:  # zipfile, its codecs and NumPy's header parser each have errors of their own
        raise RequestError(f"{path}: cannot read the inputs: {error}") from None


def _archive(arrays: Mapping[str, Array]) -> bytes:
    """As numpy.savez, which cannot store an array called "file"."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return buffer.getvalue()
