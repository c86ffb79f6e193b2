"""Decoding of unusual image files, and the cache of decoded pixels."""

import numpy as np
import pytest
from PIL import Image

from avalanche_sparsegpm.benchmarks.loading.image_cache import load_decoded_images

RAMP = np.tile(np.linspace(0.125, 0.875, 8), (8, 1))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("16.png", (RAMP * 2**16).astype(np.uint16)),
        ("12.tif", (RAMP * 2**12).astype(np.uint16)),
        ("16.pgm", (RAMP * 2**16).astype(np.int32)),
        ("unit.tif", RAMP.astype(np.float32)),
        ("bytes.tif", (RAMP * 256).astype(np.float32)),
    ],
)
def test_high_bit_depth_grayscale_is_rescaled(name, values, tmp_path):
    Image.fromarray(values).save(tmp_path / name)
    assert np.abs(load_decoded_images([tmp_path / name], 8)[0] - 256 * RAMP[..., None]).max() <= 1


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("intensity", [0, 255])
def test_transparent_pixels_are_composited_on_gray(mode, intensity, tmp_path):
    drawing = np.dstack([np.full((8, 8, 3), intensity), 255 * (RAMP > 0.5)]).astype(np.uint8)
    Image.fromarray(drawing).convert(mode).save(tmp_path / "drawing.png")
    assert load_decoded_images([tmp_path / "drawing.png"], 8)[0, 0, [0, -1], 0].tolist() == [128, intensity]


@pytest.mark.parametrize("name", ["rotated.png", "rotated.jpg", "rotated.tif"])
def test_applies_exif_orientation(name, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray((256 * RAMP).astype(np.uint8)).save(tmp_path / name, exif=exif)
    assert np.abs(load_decoded_images([tmp_path / name], 8)[0, :, :, 0] - 256 * RAMP.T).max() < 8


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0MM\0*\0\0\0\x08\0\x09\x01\x12"])
def test_ignores_corrupt_exif_metadata(exif, tmp_path):
    Image.fromarray((256 * RAMP).astype(np.uint8)).save(tmp_path / "corrupt.jpg", exif=exif)
    assert np.abs(load_decoded_images([tmp_path / "corrupt.jpg"], 8)[0, :, :, 0] - 256 * RAMP).max() < 8


@pytest.mark.parametrize(
    "corrupt", [lambda _: b"", lambda content: content[:20], lambda content: bytes(9) + content[9:]]
)
def test_corrupt_cache_is_logged_and_rebuilt(corrupt, tmp_path, photos, monkeypatch, caplog):
    monkeypatch.setenv("SPARSEGPM_CACHE", str(tmp_path / "cache"))
    photos(tmp_path, "a", 3, 4)
    files = sorted(tmp_path.glob("a/*"))
    expected = np.array(load_decoded_images(files, 4))
    (cache,) = tmp_path.glob("cache/*.rgb")
    cache.write_bytes(corrupt(cache.read_bytes()))
    assert np.array_equal(load_decoded_images(files, 4), expected)
    assert f"{cache.name} is corrupt" in caplog.text
