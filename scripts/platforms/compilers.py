"""Compiles an OpenCL program for a GPU that need not be present, and reads off its registers and spills."""

import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from clpool.compiler.targets.nvidia.inlining import inline_stages

CLANG = ["clang-19", "-x", "cl", "-cl-std=CL1.2", "-pedantic-errors", "-O3", "-S"]
ROCM_LIBRARIES = Path("/usr/lib/x86_64-linux-gnu/amdgcn/bitcode")


class CompileError(Exception):
    pass


class Usage(NamedTuple):
    registers: int
    """32-bit registers for each work-item."""
    spilled: int
    """Bytes of each work-item's variables that are kept in memory."""
    matrix_instructions: int


def run(*command: str | Path, folder: Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=600)
    if done.returncode:
        raise CompileError((done.stdout + done.stderr)[-3000:])
    return done.stdout + done.stderr


def number(pattern: str, text: str) -> int:
    if not (found := re.search(pattern, text)):
        raise CompileError(f"the compiler's output has no {pattern!r}")
    return int(found[1])


def amd(folder: Path, gpu: str) -> Usage:
    """With LLVM, as ROCm and AMD's driver for Windows do, and with ROCm's built-in functions linked in."""
    libraries = folder / "bitcode"
    libraries.mkdir()
    for library in ROCM_LIBRARIES.iterdir():
        (libraries / library.name).symlink_to(library)
    # This one holds only the version number. Debian 12's ROCm is older than gfx1100, which so gets RDNA 2's.
    if not (version := libraries / f"oclc_isa_version_{gpu.removeprefix('gfx')}.bc").exists():
        version.symlink_to(ROCM_LIBRARIES / "oclc_isa_version_1030.bc")
    target = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={gpu}", f"--rocm-device-lib-path={libraries}"]
    run(*CLANG, *target, "-mcode-object-version=4", "kernel.cl", folder=folder)
    assembly = (folder / "kernel.s").read_text()
    registers, spilled = (
        number(rf"\.{name}: *(\d+)", assembly) for name in ("vgpr_count", "private_segment_fixed_size")
    )
    return Usage(registers, spilled, assembly.count("v_wmma_f32_16x16x16_f16"))


def intel(folder: Path, gpu: str) -> Usage:
    """With the compiler of Intel's driver. A thread's registers are shared by 8, 16 or 32 work-items."""
    options = ["-options", "-cl-std=CL1.2", "--format", "zebin", "-output", "kernel", "-output_no_suffix"]
    dump = ["env", "IGC_ShaderDumpEnable=1", f"IGC_DumpToCustomDir={folder}/dump"]  # which writes the assembly
    run(*dump, "ocloc", "compile", "-file", "kernel.cl", "-device", gpu, *options, folder=folder)
    (binary,) = [path for path in (folder / "kernel", folder / "kernel.bin") if path.exists()]
    notes = binary.read_bytes().decode("latin-1")  # the binary describes itself in YAML
    width = number(r"simd_size: *(\d+)", notes)
    scratch = re.findall(r"type: *scratch\s+usage: *\w+\s+size: *(\d+)", notes)
    private = re.findall(r"type: *global\s+usage: *private_space\s+size: *(\d+)", notes)  # for one work-item
    registers = number(r"grf_count: *(\d+)", notes) * (16 if gpu == "pvc" else 8) // width
    products = sum(path.read_text().count("dpas.8x8") for path in folder.glob("dump/*.asm"))
    return Usage(registers, sum(map(int, scratch)) // width + sum(map(int, private)), products)


def nvidia(folder: Path, gpu: str) -> Usage:
    """LLVM stands in for the driver's front end, and NVIDIA's assembler checks each instruction against the GPU."""
    source = (folder / "kernel.cl").read_text()
    (folder / "kernel.ptx").write_text(ptx(source, "sm_75" if gpu == "sm_75" else "sm_80"))  # PTX runs on later GPUs
    # Linking would enforce CUDA's 48 KB of static shared memory, which the OpenCL driver does not.
    report = run("ptxas", "--verbose", "--compile-only", f"--gpu-name={gpu}", "kernel.ptx", folder=folder)
    products = (folder / "kernel.ptx").read_text().count("mma.sync")
    return Usage(number(r"Used (\d+) registers", report), number(r"(\d+) bytes stack frame", report), products)


@functools.cache
def ptx(source: str, architecture: str) -> str:
    target = ["-target", "nvptx64-nvidia-nvcl", f"-march={architecture}"]
    internal = ["-target-feature", "+ptx78", "-mlink-builtin-bitcode", os.environ["LIBCLC"]]
    target += [word for option in internal for word in ("-Xclang", option)]
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "kernel.cl").write_text(source)
        # libclc's native_exp does not compile for NVIDIA.
        run(*CLANG, *target, "-Dnative_exp=exp", "kernel.cl", folder=Path(name))
        return inline_stages((Path(name) / "kernel.s").read_bytes()).decode()
