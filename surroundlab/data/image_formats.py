"""Decoding an image file: stored values, white level and encoding, with orientation applied."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from surroundlab.base.constants import MAX_PIXELS
from surroundlab.base.errors import InputError, get_first_line
from surroundlab.data.image_encodings import STIMULUS_KEY, Encoding, parse_declared_encoding

VAN_HATEREN_SUFFIXES = frozenset({".iml", ".imc"})
RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef"}
    | {".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2"}
    | {".srf", ".srw", ".x3f"}
)
_MAX_BYTES = 16 * MAX_PIXELS
_VAN_HATEREN_SHAPE = (1024, 1536)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_JPEG_2000_SIGNATURE = b"\xff\x4f\xff\x51"
_ORIENTATION_TAG = 274


@dataclass(frozen=True)
class Stored:
    """A file's `values` on ``[row, column]`` or ``[row, column, channel]``.

    Channels are gray or RGB, with optional alpha. `white` and `encoding` are None unless the file
    or its format declares them. `is_stimulus` marks a file that `to_png` wrote.
    """

    values: np.ndarray
    white: float | None = None
    encoding: Encoding | None = None
    is_stimulus: bool = False


def wrap_array(values: np.ndarray) -> Stored:
    """Return an array as `Stored`. It is linear, but 8 bits declare nothing, as in a file."""
    return Stored(values, encoding=None if values.dtype == np.uint8 else "linear")


def decode_image(path: Path) -> Stored:
    """Decode a single-image file. Raise `InputError` if it is damaged or holds anything else."""
    suffix = path.suffix.lower()
    if suffix in RAW_SUFFIXES:
        raise _make_camera_raw_error(path)
    if suffix == ".npy":
        try:
            return wrap_array(np.lib.format.open_memmap(path, mode="r"))
        except ValueError as error:
            raise InputError(f"{path}: not a NumPy array ({get_first_line(error)})") from error
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path}: is larger than {_MAX_BYTES:,} bytes, the limit for an image")
    if suffix in VAN_HATEREN_SUFFIXES:
        return _decode_van_hateren(path)
    with path.open("rb") as file:
        is_tiff = file.read(4) in _TIFF_SIGNATURES
    if not is_tiff:
        return _decode_common_format(path)
    try:
        return _decode_tiff(path)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, LookupError, TypeError, struct.error) as error:
        raise _make_unreadable_error(path) from error


def _make_camera_raw_error(path: Path) -> InputError:
    return InputError(
        f"{path}: is a camera RAW file; develop it into a 16-bit TIFF first, for example with "
        "darktable or rawpy"
    )


def _make_too_large_error(path: Path) -> InputError:
    return InputError(f"{path}: has more than {MAX_PIXELS:,} pixels, the limit")


def _make_unreadable_error(path: Path) -> InputError:
    return InputError(
        f"{path}: cannot be read; it is damaged, too large, or not in a supported format"
    )


def _make_truncated_error(path: Path) -> InputError:
    return InputError(
        f"{path}: is damaged, and part of its image data is missing; copy it again from its "
        "source, or exclude it"
    )


def _make_multipage_error(path: Path, count: int) -> InputError:
    return InputError(f"{path}: holds {count} pages or frames; save each as a separate file")


def _apply_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF or TIFF `orientation`, 1 to 8, which is a rotation or a reflection."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values


def _decode_van_hateren(path: Path) -> Stored:
    expected_size, size = 2 * _VAN_HATEREN_SHAPE[0] * _VAN_HATEREN_SHAPE[1], path.stat().st_size
    if size != expected_size:
        raise InputError(f"{path}: a van Hateren image has {expected_size:,} bytes, not {size:,}")
    return wrap_array(np.fromfile(path, ">u2").reshape(_VAN_HATEREN_SHAPE))


def _decode_tiff(path: Path) -> Stored:
    import tifffile
    from PIL import Image

    modes = tifffile.PHOTOMETRIC
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if page.is_dng or page.photometric in (modes.CFA, modes.LINEAR_RAW):
            raise _make_camera_raw_error(path)
        # Previews and the smaller levels of a pyramid do not count as images.
        pages = [frame.aspage() for frame in file.pages]
        pages = [frame for frame in pages if not (frame.is_reduced or frame.is_mask)] or [page]
        page = pages[0]
        page_count = max(len(pages), file.series[0].size // page.size)
        if page_count > 1:
            raise _make_multipage_error(path, page_count)
        if page.size // page.samplesperpixel > MAX_PIXELS:
            raise _make_too_large_error(path)
        if np.add(page.dataoffsets, page.databytecounts).max() > file.filehandle.size:
            raise _make_truncated_error(path)
        if page.photometric not in (modes.MINISWHITE, modes.MINISBLACK, modes.RGB):
            # Pillow converts palettes and CMYK, and applies the orientation. Version 11 corrupts
            # a rotated file if it can memory-map it, so it gets a stream instead of a path.
            with path.open("rb") as stream, Image.open(stream) as image:
                return Stored(np.asarray(image.convert("RGBA")))
        values = page.asarray()
        metadata = {"icc_profile": page.iccprofile}
        orientation = page.tags.valueof(_ORIENTATION_TAG, 1)
        is_inverted = page.tags.valueof("PhotometricInterpretation") == modes.MINISWHITE

    values = np.moveaxis(values, page.axes.index("S"), -1) if "S" in page.axes else values
    values = np.atleast_3d(values)
    channel_count = 3 if page.photometric == modes.RGB else 1
    has_alpha = any(page.extrasamples[:1])  # An extra sample of type 0 is not alpha.
    if channel_count == 1 and values.shape[2] > 1 + has_alpha:
        raise _make_multipage_error(path, values.shape[2])
    values = values[..., : channel_count + has_alpha]
    # No image fills a 32-bit range, so that type implies no white level.
    has_white = values.dtype.kind == "u" and values.itemsize <= 2
    white = 2**page.bitspersample - 1 if has_white else None
    if is_inverted:
        values[..., 0] = (white or 1) - values[..., 0]
    if page.extrasamples[:1] == (tifffile.EXTRASAMPLE.ASSOCALPHA,):  # Premultiplied by alpha.
        colors, alpha = values[..., :-1], values[..., -1:] / (white or 1)
        straight = colors / np.where(alpha > 0, alpha, 1)
        colors[:] = np.minimum(np.rint(straight), white) if white else straight
    encoding = "linear" if values.dtype.kind == "f" else parse_declared_encoding(metadata)
    return Stored(_apply_orientation(values, orientation), white, encoding)


def _decode_common_format(path: Path) -> Stored:
    orientation, metadata = _read_header(path)
    content = path.read_bytes()
    is_jpeg = content.startswith(_JPEG_SIGNATURE)
    values = (_decode_jpeg if is_jpeg else _decode_with_opencv)(content, path)
    if values.ndim == 2 and "transparency" in metadata and content.startswith(b"\x89PNG"):
        values = _add_gray_png_alpha(values, content)
    try:
        encoding = "linear" if values.dtype.kind == "f" else parse_declared_encoding(metadata)
    except (ValueError, TypeError) as error:
        raise _make_unreadable_error(path) from error
    return Stored(
        _apply_orientation(values, orientation),
        _read_white_level(content, values.itemsize > 1),
        "srgb" if is_jpeg and encoding is None else encoding,
        STIMULUS_KEY in metadata,
    )


def _add_gray_png_alpha(values: np.ndarray, content: bytes) -> np.ndarray:
    """Apply the tRNS chunk, which OpenCV ignores, and Pillow does not scale for 2 or 4 bits."""
    white, bit_depth, offset = np.iinfo(values.dtype).max, content[24], content.index(b"tRNS") + 4
    key = min(int.from_bytes(content[offset : offset + 2]) * white // (2**bit_depth - 1), white)
    return np.dstack([values, (values != key) * white]).astype(values.dtype)


def _decode_jpeg(content: bytes, path: Path) -> np.ndarray:
    """Decode strictly, because OpenCV and Pillow fill the lost part of a damaged file with gray."""
    import simplejpeg

    try:
        _rows, _columns, space, _subsampling = simplejpeg.decode_jpeg_header(content)
        return simplejpeg.decode_jpeg(content, "GRAY" if space == "Gray" else "RGB", strict=True)
    except ValueError as error:
        if re.search("premature end|bad Huffman|instead of RST", str(error), re.IGNORECASE):
            raise _make_truncated_error(path) from error
    # Other warnings, such as for extraneous bytes, are common in intact files.
    return _decode_with_opencv(content, path)


def _decode_with_opencv(content: bytes, path: Path) -> np.ndarray:
    import cv2

    try:
        values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        values = None
    if values is None:
        raise _make_unreadable_error(path)
    if values.ndim == 2 or values.shape[2] < 3:
        return values
    return cv2.cvtColor(values, cv2.COLOR_BGR2RGB if values.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)


def _read_header(path: Path) -> tuple[int, dict[Any, Any]]:
    """Return the EXIF orientation and the metadata, after checking the pixel and frame counts.

    OpenCV cannot read a header alone, and a small file may decompress to gigabytes.
    """
    from PIL import Image

    try:
        with Image.open(path) as header:
            pixel_count = header.width * header.height
            # A phone's JPEG carries depth and gain maps as further frames.
            frame_count = 1 if header.format == "MPO" else getattr(header, "n_frames", 1)
            # The PNG subclass's getexif would decode every pixel.
            orientation = Image.Image.getexif(header).get(_ORIENTATION_TAG, 1)
    except Image.DecompressionBombError as error:
        raise _make_too_large_error(path) from error
    except OSError, ValueError, SyntaxError, IndexError, struct.error:
        return 1, {}  # OpenCV supports more formats, and decides whether the file is damaged.
    if pixel_count > MAX_PIXELS:
        raise _make_too_large_error(path)
    if frame_count > 1:
        raise _make_multipage_error(path, frame_count)
    return orientation, header.info


def _read_white_level(content: bytes, is_16_bit: bool) -> int | None:
    """Return the declared white level. OpenCV stores 10 or 12 bits in uint16 without scaling."""
    magic = content[:2]  # OpenCV already scales the text formats P2 and P3 if they have 8 bits.
    if magic in (b"P5", b"P6") or (magic in (b"P2", b"P3") and is_16_bit):
        _magic, _width, _height, white = re.sub(rb"#.*", b"", content[:4096]).split()[:4]
        return int(white)
    if not is_16_bit:
        return None
    if content[4:8] == b"jP  " or content.startswith(_JPEG_2000_SIGNATURE):
        bits = content[content.index(_JPEG_2000_SIGNATURE) + 42] % 128 + 1  # The SIZ marker's Ssiz.
        return 2**bits - 1
    if content[4:8] == b"ftyp":
        has_twelve_bits = content[content.index(b"av1C") + 6] & 0x20  # AVIF's codec settings.
        return 4095 if has_twelve_bits else 1023
    return None
