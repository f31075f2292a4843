from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from skimage import color

from surroundlab import InputError, data, stimuli
from surroundlab.data.images import read_stored_values


@pytest.fixture
def rgb(rng):
    return rng.integers(0, 256, (20, 30, 3), np.uint8)


def test_read_image_gives_same_luminance_in_every_format(rgb, tmp_path):
    rgb16, image = rgb.astype(np.uint16) * 257, Image.fromarray(rgb)
    for name in ("é 1.png", "b.TIF", "c.ppm", "d.bmp"):
        image.save(tmp_path / name)
    image.convert("RGBA").save(tmp_path / "alpha.png")
    image.convert("CMYK").save(tmp_path / "cmyk.tif")
    cv2.imwrite(str(tmp_path / "uint16.png"), rgb16[..., ::-1])
    tifffile.imwrite(tmp_path / "uint16.tif", rgb16, compression="lzw")
    tifffile.imwrite(
        tmp_path / "planes.tif",
        np.moveaxis(rgb16, 2, 0),
        planarconfig="separate",
        photometric="rgb",
    )
    tifffile.imwrite(tmp_path / "float.tif", (rgb / 255).astype(np.float32), photometric="rgb")
    np.save(tmp_path / "array.npy", rgb)
    paths = data.find_images([tmp_path])
    assert len(paths) == 11
    for path in paths:
        np.testing.assert_allclose(
            data.read_image(path), color.rgb2gray(rgb), atol=3e-4, err_msg=path.name
        )


def test_read_image_preserves_16_bits(tmp_path):
    ramp = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    cv2.imwrite(str(tmp_path / "color.png"), np.dstack([ramp] * 3))
    np.testing.assert_array_equal(data.read_image(tmp_path / "color.png"), ramp / 65535)


@pytest.mark.parametrize("white", [100, 255, 4095])
@pytest.mark.parametrize("is_ascii", [False, True])
def test_read_image_scales_pgm_by_declared_white_level(tmp_path, white, is_ascii):
    values = np.array([0, white // 2, white, 1], ">u2" if white > 255 else "u1")
    body = " ".join(map(str, values)).encode() + b"\n" if is_ascii else values.tobytes()
    (tmp_path / "a.pgm").write_bytes(
        f"P{2 if is_ascii else 5}\n# note\n2 2\n{white}\n".encode() + body
    )
    np.testing.assert_allclose(
        data.read_image(tmp_path / "a.pgm").ravel(), values / white, atol=4e-3
    )


def test_read_image_decodes_van_hateren_as_big_endian(tmp_path, rng):
    values = rng.integers(0, 65536, (1024, 1536)).astype(">u2")
    values.tofile(tmp_path / "imk.IMC")
    np.testing.assert_array_equal(data.read_image(tmp_path / "imk.IMC"), values / 65535)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_pixels_applies_every_orientation(rgb, tmp_path, orientation):
    image, exif = Image.fromarray(rgb), Image.Exif()
    exif[274] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    image.save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    image.save(tmp_path / "a.webp", exif=exif, lossless=True)
    tag = (274, "H", 1, orientation)
    tifffile.imwrite(tmp_path / "uint16.tif", rgb.astype(np.uint16) * 257, extratags=[tag])
    cmyk = np.asarray(image.convert("CMYK"))
    tifffile.imwrite(tmp_path / "cmyk.tif", cmyk, photometric="separated", extratags=[tag])
    with Image.open(tmp_path / "a.png") as pil_image:
        expected = np.asarray(ImageOps.exif_transpose(pil_image)) / 255
    for path in data.find_images(tmp_path):
        np.testing.assert_allclose(data.read_pixels(path), expected, atol=0.02, err_msg=path.name)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16])
def test_read_image_inverts_miniswhite_tiff(rgb, tmp_path, dtype):
    white = 1 if dtype is bool else np.iinfo(dtype).max
    levels = np.rint(rgb[..., 0] / 255 * white)
    tifffile.imwrite(tmp_path / "a.tif", (white - levels).astype(dtype), photometric="miniswhite")
    np.testing.assert_array_equal(data.read_image(tmp_path / "a.tif"), levels / white)


@pytest.mark.parametrize("bits", [10, 12])
@pytest.mark.parametrize("suffix", ["tif", "jp2", "j2k", "avif"])
def test_read_pixels_scales_10_and_12_bits_to_unit_range(rgb, tmp_path, bits, suffix):
    path = tmp_path / f"a.{suffix}"
    levels = np.rint(rgb / 255 * (2**bits - 1)).astype(np.uint16)
    if suffix == "tif":
        tifffile.imwrite(path, levels, bitspersample=bits)
    elif suffix == "avif":
        path.write_bytes(imagecodecs.avif_encode(levels, 100, bitspersample=bits, speed=10))
    else:
        path.write_bytes(
            imagecodecs.jpeg2k_encode(
                levels, 0, codecformat=suffix, bitspersample=bits, reversible=True
            )
        )
    np.testing.assert_allclose(data.read_pixels(path), rgb / 255, atol=2e-3)


@pytest.mark.parametrize(("name", "dtype"), [("a.npy", np.int64), ("a.tif", np.uint32)])
def test_read_image_accepts_wide_integers_only_as_binary_mask(rgb, tmp_path, name, dtype):
    save, path = np.save if name == "a.npy" else tifffile.imwrite, tmp_path / name
    mask = rgb[..., 0] > 127
    save(path, mask.astype(dtype))
    np.testing.assert_array_equal(data.read_image(path), mask)
    save(path, rgb[..., 0].astype(dtype))
    with pytest.raises(InputError, match=f"{name}: holds .* values from.*which value is white"):
        data.read_image(path)


def test_surround_rejects_uint8_mask_of_ones(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((9, 9), np.uint8))
    with pytest.raises(InputError, match="would show no surround"):
        stimuli.Surround(mask=data.read_image(tmp_path / "a.npy"))


@pytest.mark.parametrize("name", ["a.dng", "a.NEF", "a.orf", "a.raf", "a.rw2", "renamed.tif"])
def test_read_image_rejects_camera_raw_with_preview(rgb, tmp_path, name):
    dng_version = (50706, "B", 4, (1, 4, 0, 0))
    tifffile.imwrite(tmp_path / name, rgb, subfiletype=1, extratags=[dng_version])
    (path,) = data.find_images(tmp_path)
    with pytest.raises(InputError, match=f"{name}: is a camera RAW"):
        data.read_image(path)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_read_image_rejects_multiple_pages_or_frames(rgb, tmp_path, suffix):
    first_frame, *other_frames = (Image.fromarray(np.roll(rgb, shift, 0)) for shift in range(12))
    first_frame.save(tmp_path / f"a.{suffix}", save_all=True, append_images=other_frames)
    with pytest.raises(InputError, match=f"a.{suffix}: holds 12 pages or frames"):
        data.read_image(tmp_path / f"a.{suffix}")


def test_read_pixels_ignores_preview_and_auxiliary_frame(rgb, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(rgb[::2, ::2], subfiletype=1)
        file.write(rgb)
    image = Image.fromarray(rgb)
    options = {"quality": 100, "subsampling": 0, "append_images": [image.convert("L")]}
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, **options)
    for path in data.find_images(tmp_path):
        np.testing.assert_allclose(data.read_pixels(path), rgb / 255, atol=0.02)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_read_stored_values_keeps_alpha(rgb, tmp_path, suffix):
    alpha = rgb[..., 0]
    Image.fromarray(np.dstack([rgb, alpha])).save(tmp_path / f"a.{suffix}", lossless=True)
    np.testing.assert_array_equal(
        read_stored_values(tmp_path / f"a.{suffix}").values[..., 3], alpha
    )


@pytest.mark.parametrize("progressive", [False, True])
def test_read_image_rejects_truncated_jpeg_with_end_marker(rng, tmp_path, progressive):
    path = tmp_path / "half.jpg"
    Image.fromarray(rng.integers(0, 256, (99, 99, 3), np.uint8)).save(path, progressive=progressive)
    content, expected = path.read_bytes(), data.read_pixels(path)
    path.write_bytes(content[:-2] + bytes(40) + content[-2:])  # Extraneous bytes lose no data.
    np.testing.assert_array_equal(data.read_pixels(path), expected)
    path.write_bytes(content[: len(content) // 2] + content[-2:])
    with pytest.raises(InputError, match=r"half\.jpg: is damaged"):
        data.read_image(path)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits", "jpeg"])
def test_read_image_rejects_truncated_tiff(rng, tmp_path, compression):
    path = tmp_path / "cut.tif"
    tifffile.imwrite(path, rng.integers(0, 256, (99, 99), np.uint8), compression=compression)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match=path.name):
        data.read_image(path)


def test_find_images_skips_hidden_files_and_duplicates(rgb, tmp_path):
    (tmp_path / "inner [1]").mkdir()
    for name in ("a.png", "inner [1]/b.PNG", "._a.png"):
        Image.fromarray(rgb).save(tmp_path / name)
    for name in (".DS_Store", "README"):
        (tmp_path / name).write_text("not an image")
    paths = data.find_images([tmp_path, tmp_path / "*.png", tmp_path / "inner [1]"])
    assert [path.name for path in paths] == ["a.png", "b.PNG"]


@pytest.mark.parametrize("path_type", [str, Path])
@pytest.mark.parametrize("source", ["directory", "directory/a.png", "directory/*.png"])
def test_find_images_accepts_single_source(rgb, tmp_path, monkeypatch, path_type, source):
    monkeypatch.chdir(tmp_path)
    Path("directory").mkdir()
    Image.fromarray(rgb).save("directory/a.png")
    assert data.find_images(path_type(source)) == [Path("directory/a.png")]


@pytest.mark.parametrize(
    "suffix", [".png", ".jpg", ".tif", ".pgm", ".npy", ".iml", ".bmp", ".gif", ".webp", ".jp2"]
)
@pytest.mark.parametrize("size_fraction", [0, 0.002, 0.6])
def test_read_image_names_damaged_file(tmp_path, rng, suffix, size_fraction):
    path, values = tmp_path / f"cut{suffix}", rng.integers(0, 256, (99, 99), np.uint8)
    if suffix in (".npy", ".iml"):
        with path.open("wb") as file:
            np.save(file, values)
    else:
        Image.fromarray(values).save(path)
    path.write_bytes(path.read_bytes()[: int(size_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=path.name):
        data.read_image(path)


def test_read_image_does_not_unpickle_objects(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[{}]]), allow_pickle=True)
    with pytest.raises(InputError, match=r"a\.npy"):
        data.read_image(tmp_path / "a.npy")


@pytest.mark.filterwarnings("ignore:Palette images")
def test_read_image_matches_pillow_on_external_samples(shared):
    for path in data.find_images(
        [shared / "data/formats" / directory for directory in ("pngsuite", "jpeg", "exif")]
    ):
        with Image.open(path) as pil_image:
            image = ImageOps.exif_transpose(pil_image)
            expected = (
                np.asarray(image) / 65535
                if image.mode == "I;16"
                else color.rgb2gray(np.asarray(image.convert("RGB")))
            )
            if "transparency" in image.info and image.mode != "P":
                alpha = expected != expected[0, 0]  # PngSuite's color keys cover the corners.
            else:
                alpha = np.asarray(image.convert("RGBA"))[..., 3] / 255
        expected = alpha * expected + (1 - alpha) * 0.5
        np.testing.assert_allclose(data.read_image(path), expected, atol=0.01, err_msg=path.name)
