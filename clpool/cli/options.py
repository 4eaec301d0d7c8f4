"""Arguments and options that several commands share, as types to annotate their parameters with."""

import enum
import math
import re
from pathlib import Path
from typing import Annotated, TypedDict

import typer

from clpool.compiler.targets import TARGETS
from clpool.pool.settings import Options


class PrecisionName(enum.StrEnum):
    auto = "auto"
    fp32 = "fp32"
    fp16 = "fp16"


# Typer takes its choices from an enum, and mypy cannot follow one that is made from a table.
FamilyName = enum.StrEnum("FamilyName", ["auto", *TARGETS])  # type: ignore[misc]


def positive(value: float | None) -> float | None:
    """A callback for float options, since a range lets NaN through."""
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"expected a number above 0, got {value}")
    return value


Net = Annotated[str, typer.Argument(metavar="NET", help="A network file, or a name such as builtin:chess-6x64.")]
Board = Annotated[
    str | None,
    typer.Option(
        metavar="N|HxW",
        help="The board of a KataGo network (19 by default) or an ONNX model: a size, or a height and a width.",
    ),
]
Outputs = Annotated[
    list[str] | None, typer.Option("--outputs", metavar="NAME,NAME", help="Compute only these outputs of the network.")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shapes",
        "--shape",
        metavar="INPUT=3,9,9",
        help="The shape of one position, for an ONNX input that leaves it open. May be repeated.",
    ),
]
Devices = Annotated[
    list[str] | None,
    typer.Option(
        "--device",
        "-d",
        metavar="DEVICE",
        help="The device to use: an index, part of a name, gpu, cpu or numpy. May be repeated.",
    ),
]
Precision = Annotated[
    PrecisionName | None,
    typer.Option(help="The precision to compute in. auto uses fp16 on a GPU if that is accurate enough."),
]
Kernels = Annotated[
    FamilyName | None,
    typer.Option(help="Use the kernels written for this kind of device. auto chooses for each device."),
]
MaxBatch = Annotated[int | None, typer.Option(min=1, metavar="N", help="The most positions in one batch.")]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Read settings from this TOML file. Other options override it.")
]
Seconds = Annotated[float, typer.Option(callback=positive, metavar="S", help="Seconds to run each measurement for.")]
TokenFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="Read the server's token from this file, not from $CLPOOL_TOKEN.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the results in this .png, .svg or .pdf file.")]


def pool_options(
    devices: list[str] | None = None,
    precision: PrecisionName | None = None,
    kernels: FamilyName | None = None,
    max_batch: int | None = None,
    config: Path | None = None,
) -> Options:
    """The shared options, as arguments for a pool."""
    return Options(
        devices=devices or None,
        precision=precision and precision.value,
        kernels=kernels and kernels.value,
        max_batch=max_batch,
        config=config,
    )


class LoadArguments(TypedDict):
    board: int | tuple[int, int] | None
    outputs: list[str] | None
    shapes: dict[str, list[int]] | None


def load_arguments(board: str | None, outputs: list[str] | None, shapes: list[str] | None) -> LoadArguments:
    """The shared options, as arguments for `clpool.load`."""
    names = [name.strip() for text in outputs or () for name in text.split(",")]
    return LoadArguments(board=_board(board), outputs=names or None, shapes=dict(map(_shape, shapes or ())) or None)


def _board(text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    if not (sizes := re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX,]\s*(\d{1,9})\s*)?", text)):
        raise typer.BadParameter(
            f"expected a size, or a height and a width as in 9x13, got {text!r}", param_hint="--board"
        )
    return (int(sizes[1]), int(sizes[2])) if sizes[2] else int(sizes[1])


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    words = re.split("[,x]", sizes) if sizes else []
    if not name or not all(word.strip().isdecimal() and len(word) < 10 for word in words):
        raise typer.BadParameter(f"expected an input and its shape, as in x=3,9,9, got {text!r}", param_hint="--shapes")
    return name, list(map(int, words))


def counts(text: str, option: str, most: int) -> list[int]:
    """A list such as 1,16,256, in rising order."""
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 10 and 1 <= int(word) <= most for word in words):
        raise typer.BadParameter(f"expected a list of numbers from 1 to {most}, got {text!r}", param_hint=option)
    return sorted(set(map(int, words)))
