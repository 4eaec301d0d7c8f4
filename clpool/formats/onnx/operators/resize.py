"""Resizing, one axis after another. Each new element is a weighted sum of a few old ones, all worked out at load."""

import math

import numpy as np

from clpool.errors import NetworkError
from clpool.formats.onnx import compose
from clpool.formats.onnx.compose import apply
from clpool.formats.onnx.node import Node, Result, translates
from clpool.formats.onnx.values import MAX_COUNT, Value, keep_apart, wrap_axes
from clpool.network.graph import FLOAT, Array, constant

_CROP = "tf_crop_and_resize"
_TRANSFORMS = ("asymmetric", "align_corners", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", _CROP)


@translates("Resize", "Upsample")
def resize(node: Node) -> Result:
    x = node.input(0)
    axes = wrap_axes(node.attribute("axes") or list(range(x.rank)), x.rank)
    transform = node.choice("coordinate_transformation_mode", *_TRANSFORMS, "tf_half_pixel_for_nn")
    nearest = node.choice("mode", "nearest", "linear", "bilinear", "cubic") == "nearest"
    region = node.known(1).tolist() if transform == _CROP else [0.0] * len(axes) + [1.0] * len(axes)
    if len(region) != 2 * len(axes) or not all(abs(bound) < MAX_COUNT for bound in region):
        raise NetworkError(f"the region {region} does not fit the axes {axes}")
    y = x if nearest else compose.cast(x, FLOAT)
    for i, (axis, (scale, size)) in enumerate(zip(axes, _targets(node, x, axes), strict=True)):
        extent, crop = x.shape[axis], region[i :: len(axes)]
        if (scale, size, crop) == (1, extent, [0, 1]):
            continue
        keep_apart(x, axis)
        places = _places(transform, extent, size, scale, crop)
        if nearest:
            y = compose.gather(
                y, Value(constant(np.clip(_round(node, places, scale), 0, extent - 1).astype(int))), axis
            )
        else:
            y = _interpolate(node, y, axis, places, scale)
        if transform == _CROP:
            inside = ((places >= 0) & (places <= extent - 1)).reshape(-1, *[1] * (x.rank - axis - 1))
            outside = compose.cast(Value(constant(node.attribute("extrapolation_value"))), y.dtype)
            y = apply("where", Value(constant(inside)), y, outside)
    return compose.cast(y, x.dtype)


def _targets(node: Node, x: Value, axes: list[int]) -> list[tuple[float, int]]:
    """For each axis, its scale and its new length."""
    extents, at = [x.shape[axis] for axis in axes], 1 if node.type == "Upsample" or node.opset < 11 else 2
    scales = node.known(at).tolist() if node.has(at) else node.attribute("scales", [])
    sizes = node.extents(3)
    if sorted([len(scales), len(sizes)]) != [0, len(axes)]:
        raise NetworkError(f"it needs either a scale or a size for each of the axes {axes}")
    if scales:
        lengths = [
            float(np.float32(min(abs(scale), MAX_COUNT + 1)) * np.float32(n))
            for scale, n in zip(scales, extents, strict=True)
        ]
    else:
        for axis, size in zip(axes, sizes, strict=True):
            if size != x.extents[axis] and (size.scaled or x.has_batch_on(axis)):
                raise NetworkError(f"it mixes positions with each other: it resizes {x} to {sizes}")
        lengths = [x.shape[a] if x.has_batch_on(a) else size.units for a, size in zip(axes, sizes, strict=True)]
        scales = [length / n for length, n in zip(lengths, extents, strict=True)]
        if (policy := node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")) != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
            lengths = [scales[0] * n + 0.5 for n in extents]
    if not all(scale > 0 and 1 <= length <= MAX_COUNT for scale, length in zip(scales, lengths, strict=True)):
        raise NetworkError(f"resizing {x} by {scales} leaves no elements, or is past the limit of {MAX_COUNT:,}")
    return list(zip(scales, map(math.floor, lengths), strict=True))


def _places(transform: str, extent: int, size: int, scale: float, crop: list[float]) -> Array:
    """Where each new element lies among the old ones."""
    new, exact = np.arange(size), extent * scale
    places: Array
    match transform:
        case "asymmetric":
            places = new / scale
        case "align_corners":
            places = new * (extent - 1) / max(size - 1, 1)
        case "tf_half_pixel_for_nn":
            places = (new + 0.5) / scale
        case "tf_crop_and_resize":
            along = new / (size - 1) if size > 1 else new + 0.5
            places = (crop[0] + along * (crop[1] - crop[0])) * (extent - 1)
        case "half_pixel_symmetric":
            places = (new + 0.5) / scale - 0.5 + extent / 2 * (1 - size / exact)
        case _:
            places = new * 0.0 if size == 1 and transform == "pytorch_half_pixel" else (new + 0.5) / scale - 0.5
    return places.astype(FLOAT).astype(float)  # a scale such as 1/3 is stored inexactly, and 1 / that should be 3


def _round(node: Node, places: Array, scale: float) -> Array:
    before_opset_11 = "ceil" if scale < 1 else "floor"
    mode = node.choice("nearest_mode", before_opset_11, "ceil", "floor", "round_prefer_floor", "round_prefer_ceil")
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
    return np.asarray((np.ceil if mode in ("ceil", "round_prefer_floor") else np.floor)(places + shift))


def _interpolate(node: Node, x: Value, axis: int, places: Array, scale: float) -> Value:
    extent, cubic = x.shape[axis], node.attribute("mode") == "cubic"
    stretch = min(scale, 1) if node.attribute("antialias") else 1
    reach = math.ceil((1 + cubic) / stretch)
    if reach * len(places) > 4 * MAX_COUNT:
        raise NetworkError(f"a filter of {2 * reach:,} taps is past the limit")
    taps = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    distances = np.abs(taps - places[:, None]) * stretch
    with np.errstate(all="ignore"):
        weights = _cubic(distances, node.attribute("cubic_coeff_a")) if cubic else np.maximum(1 - distances, 0)
        if node.attribute("exclude_outside"):
            weights *= (taps >= 0) & (taps < extent)
        weights = np.nan_to_num(weights / weights.sum(1, keepdims=True))
    seen = compose.gather(x, Value(constant(np.clip(taps, 0, extent - 1).astype(int))), axis)
    terms = apply("mul", seen, Value(constant(weights.reshape(*weights.shape, *[1] * (x.rank - axis - 1)))))
    return compose.squeeze(compose.reduce("sum", terms, [axis + 1]), axis + 1)


def _cubic(d: Array, a: float) -> Array:
    """Keys's cubic convolution kernel, at distances `d`."""
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2 * (d < 2))
