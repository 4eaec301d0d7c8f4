"""The JSON file that a benchmark writes for figures.py: its records, and how, where and on what code it ran."""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import clpool
from clpool.ipc.system import usable_cores

VERSION = 1


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there, for figures.py")


def output_of(*command: str) -> str:
    """Empty where the program is missing, or fails."""
    try:
        return subprocess.check_output(command, cwd=Path(__file__).parent, stderr=subprocess.DEVNULL, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


@cache
def commit() -> str:
    """$CLPOOL_COMMIT names the commit of a copy that has no git history."""
    return os.environ.get("CLPOOL_COMMIT") or output_of("git", "rev-parse", "--short", "HEAD") or "unknown"


@cache
def machine() -> dict[str, Any]:
    named = re.search(r"Model name: +(.+)", output_of("lscpu"))
    gpu = output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").partition("\n")[0]
    return {"cpu": named[1] if named else platform.processor(), "cores": usable_cores(), "gpu": gpu or None}


def command() -> str:
    """The command line without --json, and without the folders that files were in."""
    words = sys.argv[1:]
    if "--json" in words:
        del words[words.index("--json") : words.index("--json") + 2]
    names = [Path(word).name if Path(word).is_absolute() else word for word in words]
    return shlex.join(["python", f"scripts/bench/{Path(sys.argv[0]).name}", *names])


def save(file: Path | None, records: Sequence[Mapping[str, Any]], **software: str) -> None:
    """Does nothing without a file. `software` gives the peers' versions."""
    if file is None:
        return
    head = {"version": VERSION, "command": command(), "commit": commit(), "machine": machine(), "software": software}
    head["release"] = clpool.__version__.partition(".dev")[0]
    short = json.loads(json.dumps(records), parse_float=lambda text: float(f"{float(text):.5g}"))
    lines = ",\n".join(json.dumps(record) for record in short)  # a line for each, so that a diff can be read
    file.write_text(f'{json.dumps(head)[:-1]}, "records": [\n{lines}\n]}}\n', "utf-8")
