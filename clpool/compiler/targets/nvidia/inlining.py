"""Inlines a kernel's device functions in its PTX.

NVIDIA's OpenCL compiler takes a time that grows with the square of a function's length, so it is given a kernel's
stages as separate functions. But ptxas would keep the calls, and serialise every wgmma because of them.
"""

import re
from itertools import count

_EARLY_EXIT = b"exit; //@@first build"  # see kernels/nvidia/ptx.cl
_FUNCTION = re.compile(
    rb"^\.func\s+(stage\d+)\b[^{;]*(?:;|\{(.*?)^\}\n(?=(?:\s*//[^\n]*\n)*\n*(?:\.|\0|\Z)))", re.MULTILINE | re.DOTALL
)
_CALL = re.compile(rb"\{ // callseq[^}]*?call\.uni\s+(stage\d+),[^}]*\} // callseq \d+")
_ARGUMENT = re.compile(rb"st\.param\.[bus](\d+)\s+\[param(\d+)(?:\+0)?\], ([^;]+);")
_PARAMETER = re.compile(rb"ld\.param\.([bus])(\d+)\s+(%\w+), \[stage\d+_param_(\d+)\];")


def inline_stages(ptx: bytes) -> bytes:
    """Any other binary comes back as it is. PTX in an unknown form keeps its calls, and is still right."""
    if _EARLY_EXIT not in ptx:
        return ptx
    ptx = ptx.replace(_EARLY_EXIT, b"")
    bodies = {found[1]: found[2] for found in _FUNCTION.finditer(ptx) if found[2]}
    numbers = count()

    def inline(call: re.Match[bytes]) -> bytes:
        if call[1] not in bodies:
            return call[0]
        # The body's registers hide the caller's, so the arguments are copied outside its braces.
        end = b"$after_call%d" % next(numbers)
        copies = [
            b".reg .b%b %%argument%b; mov.b%b %%argument%b, %b;" % (bits, place, bits, place, value)
            for bits, place, value in _ARGUMENT.findall(call[0])
        ]
        body = re.sub(rb"\bret;", b"bra.uni %b;" % end, _PARAMETER.sub(_read_argument, bodies[call[1]]))
        return b"\n".join([b"{", *copies, b"{", body, b"}}", end + b":"])

    inlined = _CALL.sub(inline, _FUNCTION.sub(b"", ptx))
    return ptx if re.search(rb"(?m)^[^/\n]*\bstage\d", inlined) else inlined


def _read_argument(load: re.Match[bytes]) -> bytes:
    """Like `ld`, and unlike `mov`, `cvt` takes registers that are wider than its type."""
    kind = (b"s" if load[1] == b"s" else b"u") + load[2]
    return b"cvt.%b.%b %b, %%argument%b;" % (kind, kind, load[3], load[4])
