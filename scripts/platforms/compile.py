"""Compiles clpool's kernels for AMD, Intel and NVIDIA GPUs without the hardware, and reports registers and spills.

    python scripts/platforms/compile.py [--short] [--verbose] [GPU ...]

The kernels are those that clpool would choose on each GPU, for a graph of every operator and for built-in networks.
It fails if one does not compile as OpenCL C 1.2, if a portable or matrix one spills, or if a matrix one's assembly
lacks the matrix instruction. Run it through `with-compilers`.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import compilers
from compilers import CompileError, Usage

import clpool
from clpool.compiler.compile import Compiler
from clpool.compiler.plan import DeviceCaps, Launch
from clpool.compiler.targets import TARGETS
from clpool.compiler.targets.matrix.capabilities import DPAS8, DPAS16, RDNA3, RDNA4
from clpool.compiler.targets.nvidia.capabilities import GEFORCE_MMA, TURING_MMA
from clpool.compiler.targets.portable.capabilities import INTEL_GPU_ACCUMULATORS
from clpool.ipc.system import usable_cores
from clpool.network.graph import Graph

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from tests.kernels.cases import SHEETS, sheet


class Gpu(NamedTuple):
    example: str
    compile: Callable[[Path, str], Usage]
    caps: DeviceCaps
    targets: tuple[str, ...] = ("portable",)


RADEON = DeviceCaps(is_cpu=False, compute_units=40, local_bytes=64 << 10, max_threads=256, vector_width=1)
GCN = replace(RADEON, subgroup_size=64)
INTEL = replace(RADEON, compute_units=96, max_accumulators=INTEL_GPU_ACCUMULATORS, subgroup_size=16)
ARC = replace(INTEL, compute_units=512)
GEFORCE = replace(RADEON, local_bytes=98 << 10, max_threads=1024, matrix_unit=GEFORCE_MMA)
GPUS = {
    "gfx803": Gpu("Radeon RX 580", compilers.amd, replace(GCN, local_bytes=32 << 10)),
    "gfx906": Gpu("Radeon VII", compilers.amd, GCN),
    "gfx1030": Gpu("Radeon RX 6800", compilers.amd, RADEON),
    "gfx1100": Gpu("Radeon RX 7900", compilers.amd, replace(RADEON, matrix_unit=RDNA3), ("portable", "matrix")),
    "gfx1151": Gpu("Radeon 8060S", compilers.amd, replace(RADEON, compute_units=20, matrix_unit=RDNA3), ("matrix",)),
    "gfx1201": Gpu("Radeon RX 9070", compilers.amd, replace(RADEON, matrix_unit=RDNA4), ("matrix",)),
    "skl": Gpu("Intel HD 530", compilers.intel, replace(INTEL, compute_units=24)),
    "tgllp": Gpu("Intel Iris Xe", compilers.intel, INTEL),
    "dg2": Gpu(
        "Intel Arc A770", compilers.intel, replace(ARC, matrix_unit=DPAS8, subgroup_size=8), ("portable", "matrix")
    ),
    "pvc": Gpu("Intel Max 1100", compilers.intel, replace(ARC, matrix_unit=DPAS16), ("matrix",)),
    "sm_75": Gpu(
        "GeForce RTX 20", compilers.nvidia, replace(GEFORCE, local_bytes=62 << 10, matrix_unit=TURING_MMA), ("nvidia",)
    ),
    "sm_86": Gpu("GeForce RTX 30", compilers.nvidia, GEFORCE, ("nvidia",)),
    "sm_89": Gpu("GeForce RTX 40", compilers.nvidia, GEFORCE, ("nvidia",)),
    "sm_120": Gpu("GeForce RTX 50", compilers.nvidia, GEFORCE, ("nvidia",)),
}
SHORT_MATRIX = "transformer", "tower", "go-1x256"
"""The graphs that --short compiles for the matrix target, which has only two templates."""


def launches(graphs: list[Graph], caps: DeviceCaps, target: str, short: bool) -> list[Launch]:
    """One for each program. Of the matrix target's, only those that are not portable ones."""
    ways = [("fp16", False)] if short else [("fp16", False), ("fp32", False), ("fp16", True)]
    found = {}
    for graph, (precision, quick) in product(graphs, ways):
        if precision in TARGETS[target].precisions:
            compiler = Compiler(graph, caps, precision, target, quick=quick)
            for schedule in compiler.plan([256] if short else compiler.batch_limits(256), {}).schedules:
                found |= {launch.source: launch for launch in schedule.launches}
    return [launch for source, launch in found.items() if target != "matrix" or "FRAGMENT_M" in source]


def is_faulty(result: Usage | CompileError, target: str) -> bool:
    """NVIDIA's driver has a front end of its own, so spills after clang's prove nothing."""
    if isinstance(result, CompileError):
        return True
    return (result.spilled > 0 and target != "nvidia") or (target == "matrix" and not result.matrix_instructions)


def compile_one(name: str, launch: Launch) -> Usage | CompileError:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_text(launch.source)
        try:
            return GPUS[name].compile(Path(folder), name)
        except CompileError as error:
            return error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gpus", nargs="*", default=list(GPUS), metavar="GPU", help=", ".join(GPUS))
    parser.add_argument("--short", action="store_true", help="only fp16 at batches of 256")
    parser.add_argument("--verbose", action="store_true", help="a line for every kernel")
    options = parser.parse_args()
    if unknown := set(options.gpus) - set(GPUS):
        parser.error(f"no such GPU: {', '.join(unknown)}")

    graphs = {fill.__name__: sheet(fill).network()._graph for fill in SHEETS}
    graphs |= {name: clpool.load(f"builtin:{name}")._graph for name in ("chess-2x64", "go-1x256")}
    failures = 0
    print(f"{'GPU':8} {'such as':15} {'target':8} {'kernels':>7} {'most registers':>14} {'that spill':>10}")
    rows = [(name, target) for name in options.gpus for target in GPUS[name].targets]
    for name, target in rows:
        gpu = GPUS[name]
        chosen = SHORT_MATRIX if options.short and target == "matrix" else graphs
        kernels = launches([graphs[key] for key in chosen], gpu.caps, target, options.short)
        with ThreadPoolExecutor(usable_cores()) as threads:
            results = list(threads.map(compile_one, [name] * len(kernels), kernels))
        usages = [usage for usage in results if isinstance(usage, Usage)]
        most, spilling = max((u.registers for u in usages), default=0), sum(u.spilled > 0 for u in usages)
        print(f"{name:8} {gpu.example:15} {target:8} {len(kernels):7} {most:14} {spilling:10}", flush=True)
        failures += not kernels
        for launch, result in zip(kernels, results, strict=True):
            failures += is_faulty(result, target)
            if is_faulty(result, target) or options.verbose:
                print(f"    {launch.label}, {launch.threads} work-items: {result}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
