"""Encodings, which map stored values to linear luminance, and the metadata that declares them."""

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from surroundlab.base.arrays import Array, get_namespace

type Encoding = str | float | np.ndarray
"""``linear``, ``srgb``, a gamma, or the luminances of evenly spaced values from 0 to 1."""
STIMULUS_KEY = "surroundlab encoding"
"""The keyword of the PNG text chunk that holds an exported stimulus' `Encoding`, as JSON."""
_PNG_HEADER_SIZE = 33  # The signature and the IHDR chunk.
_ICC_TABLE_SIZE = 4096
_SRGB_TOLERANCE = 0.01
"""In luminance. Profiles approximate the sRGB curve by tables, and by a gamma of 2.2."""


def decode_srgb(values: Array) -> Array:
    """Return the linear luminance of sRGB `values`, by IEC 61966-2-1."""
    xp = get_namespace(values)
    curved = ((xp.clip(values, 0, None) + 0.055) / 1.055) ** 2.4
    return xp.where(values <= 0.04045, values / 12.92, curved)


def is_linear(encoding: Encoding | None) -> bool:
    """Return whether `encoding` leaves values unchanged."""
    return not isinstance(encoding, np.ndarray) and encoding in ("linear", 1)


def decode_values(values: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Return the linear luminance of `values`, which lie in 0..1 unless `encoding` is linear."""
    if isinstance(encoding, np.ndarray):
        return np.interp(values, np.linspace(0, 1, len(encoding)), encoding)
    if isinstance(encoding, str):
        return decode_srgb(values) if encoding == "srgb" else values
    return values**encoding


def describe_encoding(encoding: Encoding) -> str:
    """Return a label for results, such as ``gamma 2.2``."""
    if isinstance(encoding, np.ndarray):
        return "lookup table"
    return encoding if isinstance(encoding, str) else f"gamma {encoding:.4g}"


def parse_declared_encoding(metadata: Mapping[Any, Any]) -> Encoding | None:
    """Return the encoding that Pillow's ``info`` declares, in PNG's order of precedence."""
    if STIMULUS_KEY in metadata:
        stated = np.array(json.loads(metadata[STIMULUS_KEY]), float)
        return stated if stated.ndim else float(stated)
    if metadata.get("icc_profile"):
        return _parse_icc_encoding(metadata["icc_profile"])
    if "srgb" in metadata:
        return "srgb"
    return 1 / metadata["gamma"] if metadata.get("gamma") else None


def _parse_icc_encoding(profile: bytes) -> Encoding | None:
    """Return the gray or green tone curve of an ICC profile, or None if it has no valid one."""
    values = np.linspace(0, 1, _ICC_TABLE_SIZE)
    try:
        (tag_count,) = struct.unpack_from(">I", profile, 128)
        tags = struct.iter_unpack(">4sII", profile[132 : 132 + 12 * tag_count])
        offset = next(offset for name, offset, _ in tags if name in (b"kTRC", b"gTRC"))
        table = _evaluate_icc_curve(profile[offset:], values)
    except struct.error, StopIteration, ValueError, IndexError:
        return None
    if np.allclose(table, values, atol=1e-4):
        return "linear"
    return "srgb" if np.allclose(table, decode_srgb(values), atol=_SRGB_TOLERANCE) else table


def _evaluate_icc_curve(tag: bytes, values: np.ndarray) -> np.ndarray:
    """Evaluate a ``curv`` or ``para`` tag (ICC.1:2010, 10.5 and 10.16), which Pillow cannot."""
    if tag.startswith(b"curv"):
        entries = np.frombuffer(tag, ">u2", int.from_bytes(tag[8:12]), 12)
        if len(entries) > 1:
            return decode_values(values, entries / 65535)
        return values ** (entries[0] / 256) if len(entries) else values
    function_type = int.from_bytes(tag[8:10])
    parameters = np.frombuffer(tag, ">i4", (1, 3, 4, 5, 7)[function_type], 12) / 65536
    gamma, a, b, c, d, e, f = np.append(parameters, (1, 1, 0, 0, 0, 0, 0)[len(parameters) :])
    power = np.maximum(a * values + b, 0) ** gamma
    return power + c if function_type < 3 else np.where(values >= d, power + e, c * values + f)


def declare_png_encoding(png: bytes, encoding: float | np.ndarray) -> bytes:
    """Return `png` with chunks that declare a stimulus' gamma or lookup table."""
    text = f"{STIMULUS_KEY}\0{json.dumps(np.asarray(encoding).tolist())}"
    chunks = [b"tEXt" + text.encode()]
    if not isinstance(encoding, np.ndarray):
        chunks.append(b"gAMA" + round(100_000 / encoding).to_bytes(4))
    framed = [(len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks]
    return b"".join([png[:_PNG_HEADER_SIZE], *framed, png[_PNG_HEADER_SIZE:]])
