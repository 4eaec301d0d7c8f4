"""Leads from a refusal back to a line of the user's code."""

import os
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.fx.traceback import preserve_node_meta, set_stack_trace
from torch.overrides import TorchFunctionMode

_ROOT = Path(__file__).parents[2]
_PACKAGES = tuple(f"{_ROOT / parent / 'torch'}{os.sep}" for parent in ("network", "formats"))
_LIBRARIES = (*_PACKAGES, os.path.dirname(torch.__file__) + os.sep)


class RecordOrigins(TorchFunctionMode):  # type: ignore[misc]
    """Stores the user's line with each node. The exporter itself looks only in methods that are named `forward`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with preserve_node_meta():
            set_stack_trace(traceback.format_list(_users_frames(traceback.extract_stack())[-1:]))
            return function(*args, **(kwargs or {}))


def users_frame() -> traceback.FrameSummary | None:
    """The line of the user's method that is running, if any is."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        if frame.f_code.co_qualname == "Call.__call__":
            return None
        frame = frame.f_back
    return frame and traceback.FrameSummary(frame.f_code.co_filename, frame.f_lineno, "", lookup_line=False)


def describe_frame(frame: traceback.FrameSummary | None) -> str:
    return "" if frame is None else f" at `{frame.line}` ({frame.filename}, line {frame.lineno})"


def explain(error: BaseException) -> str:
    """The exporter's errors run to pages. This keeps the first cause, and the line of the user's code."""
    while error.__cause__ is not None:
        error = error.__cause__
    own = _users_frames(traceback.extract_tb(error.__traceback__))
    place = describe_frame(own[-1] if own else None)
    if "DataDependent" in type(error).__name__:
        return f"its control flow or shapes depend on a tensor's values{place}; use torch.where or masked_fill"
    if type(error).__name__ == "DispatchError" and (node := _failed_node(error)) is not None:
        origin = " ".join(node.meta.get("stack_trace", "").split())
        return (
            f"PyTorch's exporter has no ONNX form for {node.target}{origin and f' ({origin})'};"
            " write that step with other operations, or do it in the caller"
        )
    return f"PyTorch cannot export it{place}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _failed_node(error: BaseException) -> torch.fx.Node | None:
    """The exporter's error names an operator, but only its frames hold the node, which has the user's line."""
    values = (value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values())
    return next((value for value in values if isinstance(value, torch.fx.Node)), None)


def _users_frames(frames: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """Those below the `forward` of the export's wrapper, and outside PyTorch."""
    starts = (at for at, x in enumerate(frames) if x.name == "forward" and x.filename.startswith(_PACKAGES))
    return [frame for frame in frames[next(starts, len(frames)) :] if not frame.filename.startswith(_LIBRARIES)]
