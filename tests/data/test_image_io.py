import struct
import zlib

import numpy as np
import pytest
import timm.data
from PIL import Image

from nbsupport import InputError
from nbsupport.data import image_io
from nbsupport.data.image_directory import load_image_directory
from nbsupport.data.image_io import decode_image
from nbsupport.data.preprocessing import Preprocessing

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 10), dtype=np.uint8)
GREY = Image.fromarray(PIXELS)
PIXELS_16_BIT = PIXELS.astype(np.uint16) * 257
ENCODINGS = {
    **{f"{mode}.png": GREY.convert(mode) for mode in ("L", "LA", "RGB", "RGBA", "P")},
    **{f"{mode}.tiff": GREY.convert(mode) for mode in ("CMYK", "I", "F")},
    **{f"L.{suffix}": GREY for suffix in ("bmp", "gif", "pgm", "tga", "webp", "jp2")},
    **{f"16.{suffix}": Image.fromarray(PIXELS_16_BIT) for suffix in ("png", "tiff", "pgm")},
    "big-endian.tiff": Image.fromarray(PIXELS_16_BIT.astype(">u2")),
    "unit.tiff": Image.fromarray(PIXELS.astype("f4") / 255),
}


def read_image(path, shape=(1, 8, 10)):
    return Preprocessing().convert_image(decode_image(path), shape)


def save_48_bit_png(values, path):
    """Pillow cannot write this format."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">2I5B", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    contents = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"):
        contents += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(contents)


@pytest.fixture
def load_files(tmp_path):
    """Saves arrays as image files, and loads them as a data set."""

    def save_and_load(arrays, suffix="png", **keywords):
        for index, values in enumerate(arrays):
            path = tmp_path / f"{index:02}.{suffix}"
            if values.ndim == 3 and values.dtype == np.uint16:
                save_48_bit_png(values, path)
            else:
                Image.fromarray(values).save(path)
        return load_image_directory(tmp_path, labelled=False, **keywords)

    return save_and_load


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("name", ENCODINGS)
def test_image_encodings_load_identically(name, channel_count, tmp_path):
    ENCODINGS[name].save(tmp_path / name, lossless=True)
    expected = [PIXELS] * channel_count
    assert np.array_equal(read_image(tmp_path / name, (channel_count, 8, 10)), expected)
    dataset = load_image_directory(tmp_path, channel_count, labelled=False)
    assert np.array_equal(dataset.images[0], expected)


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
def test_exif_orientation_is_applied(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = GREY.transpose(Image.Transpose.ROTATE_90)
    rotated.save(path := tmp_path / f"rotated.{suffix}", exif=exif, lossless=True)
    assert np.array_equal(read_image(path)[0], PIXELS)


def test_signed_or_oversized_image_raises_input_error(tmp_path, monkeypatch):
    Image.fromarray(PIXELS.astype("f4") - 9).save(tmp_path / "signed.tiff")
    with pytest.raises(InputError, match=r"signed\.tiff has values from -"):
        read_image(tmp_path / "signed.tiff")
    GREY.save(tmp_path / "large.png")
    monkeypatch.setattr(image_io, "MAX_PIXELS", 79)
    with pytest.raises(InputError, match=r"large\.png.*over 79 pixels"):
        read_image(tmp_path / "large.png")


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(("suffix", "channel_count"), [("png", 1), ("tiff", 1), ("png", 3)])
def test_bit_depth_is_inferred_from_the_whole_data_set(
    bit_depth, suffix, channel_count, load_files
):
    expected = np.stack([PIXELS // 20, PIXELS])[:, None].repeat(channel_count, 1)
    values = (expected * ((2**bit_depth - 1) / 255)).round().astype(np.uint16)
    dataset = load_files(values.transpose(0, 2, 3, 1).squeeze(), suffix)
    assert np.array_equal(dataset.images, expected)


def test_bit_depth_setting_resolves_an_outlier(load_files):
    arrays = [np.full((2, 2), value, np.uint16) for value in [2570] * 30 + [65535]]
    with pytest.raises(InputError, match=r"30\.png.*ambiguous.*model\.bit_depth = 16"):
        load_files(arrays)
    assert load_files(arrays, bit_depth=16).images.unique().tolist() == [10, 255]


@pytest.mark.parametrize(("ink", "expected"), [(0, 255 - PIXELS), (255, PIXELS)])
def test_drawing_in_alpha_gets_a_contrasting_background(ink, expected, load_files):
    drawing = np.dstack([np.full_like(PIXELS, ink)] * 3 + [PIXELS])
    assert np.array_equal(load_files([drawing]).images[0], [expected] * 3)


def test_black_strokes_survive_beside_coloured_ones(load_files):
    drawing = np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [255, 0, 0, 255]]], np.uint8)
    pixels = load_files([drawing]).images[0, :, 0].T
    assert pixels.tolist() == [[255, 255, 255], [0, 0, 0], [255, 0, 0]]


@pytest.mark.parametrize(("transparency", "background"), [("auto", PIXELS), ("black", 0)])
def test_cut_out_photograph_keeps_its_colours_by_default(transparency, background, load_files):
    is_opaque = np.tri(8, 10, dtype=np.uint8)
    dataset = load_files([np.dstack([PIXELS, 255 * is_opaque])], transparency=transparency)
    assert np.array_equal(dataset.images[0, 0], np.where(is_opaque, PIXELS, background))


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timm_transform_matches_timm(crop_mode, load_files):
    photograph = np.dstack([PIXELS, PIXELS // 2, 255 - PIXELS])
    config = {"crop_pct": 0.75, "interpolation": "bilinear", "crop_mode": crop_mode}
    transform = timm.data.create_transform((3, 6, 6), mean=(0, 0, 0), std=(1, 1, 1), **config)
    dataset = load_files([photograph], size=(6, 6), timm_transform=config | {"mean": [0, 0, 0]})
    assert np.array_equal(dataset.images[0] / 255, transform(Image.fromarray(photograph)))


@pytest.mark.parametrize("white", [1.0000002, 255.00003])
def test_rounding_error_in_float_files_does_not_raise_the_white_level(white, load_files):
    pixels = np.maximum(PIXELS, 255 * np.eye(8, 10))
    dataset = load_files([(pixels * (white / 255)).astype("f4")], "tiff")
    assert np.array_equal(dataset.images[0, 0], pixels)


def test_float_files_that_overshoot_1_raise_input_error(load_files):
    with pytest.raises(InputError, match=r"00\.tiff has fractional values up to"):
        load_files([PIXELS.astype("f4") / 200], "tiff")


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("config", [{}, *({"crop_pct": value} for value in (0.7, 0.99, 1, 1.15))])
def test_changes_geometry_agrees_with_timm_transform(config, crop_mode, tmp_path):
    pixels = np.tile(PIXELS[:, :8], (2, 2))
    Image.fromarray(pixels).convert("RGB").save(tmp_path / "image.png")
    decoded, shape = decode_image(tmp_path / "image.png"), (3, 16, 16)
    preprocessing = Preprocessing(timm_transform=config | {"crop_mode": crop_mode})
    is_changed = (preprocessing.convert_image(decoded, shape) != pixels).any()
    assert preprocessing.changes_geometry(decoded, shape) == is_changed
