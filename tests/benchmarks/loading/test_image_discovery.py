"""Image discovery in directories with irregular layouts and file formats."""

import logging
import unicodedata

import pytest
from PIL import Image

from avalanche_sparsegpm.benchmarks.loading.image_discovery import read_image_directories


def count_split_sizes(root, classes="ab"):
    pixels = read_image_directories(root, classes, 4, seed=0)
    return int((~pixels.is_test).sum()), int(pixels.is_test.sum())


@pytest.mark.parametrize("held_out", ["val", "Valid", "validation", "TEST"])
def test_held_out_directory_is_used_as_test_split(held_out, tmp_path, photos):
    photos(tmp_path / "Train", "ab", 5, 4)
    photos(tmp_path / held_out, "ab", 3, 4)
    assert count_split_sizes(tmp_path) == (10, 6)


def test_prefers_test_directory_and_logs_unused_split(tmp_path, photos, caplog):
    for split, count in (("train", 5), ("valid", 3), ("test", 2)):
        photos(tmp_path / split, "ab", count, 4)
    assert count_split_sizes(tmp_path) == (10, 4)
    assert "valid contains some of the classes, but is not used" in caplog.text


def test_reads_subdirectories_once_and_skips_hidden_ones(tmp_path, photos):
    photos(tmp_path, ["a", "a/more/deep", "b/images", "b/.thumbnails"], 5, 4)
    (tmp_path / "a/more/back").symlink_to(tmp_path / "a")
    assert sum(count_split_sizes(tmp_path)) == 15


@pytest.mark.parametrize(("on_disk", "in_list"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_class_names_match_across_unicode_normalization_forms(on_disk, in_list, tmp_path, photos):
    photos(tmp_path, [unicodedata.normalize(on_disk, "Épagneul"), "b"], 5, 4)
    assert count_split_sizes(tmp_path, [unicodedata.normalize(in_list, "épagneul"), "b"]) == (8, 2)


def test_reads_all_image_formats_and_logs_skipped_files(tmp_path, photos, caplog):
    photos(tmp_path, "ab", 2, 4)
    image = Image.new("RGB", (16, 16))
    for name, image_format in {"x.jfif": "JPEG", "x.gif": "GIF", "x.tga": "TGA", "x.ico": "ICO", "x": "PNG"}.items():
        image.save(tmp_path / "a" / name, image_format)
    for name in ("boxes.xml", "more.xml", "Thumbs.db"):
        (tmp_path / "a" / name).write_text("no image")
    with caplog.at_level(logging.INFO):
        assert sum(count_split_sizes(tmp_path)) == 9
    assert f"Read 9 images from {tmp_path}. Skipped 3 other files: 2 .xml, 1 .db." in caplog.text


@pytest.mark.parametrize(("name", "content"), [("phone.heic", b"\0\0\0\x18ftypheic"), ("cut.ppm", b"P6 4")])
def test_undecodable_image_error_names_the_file(name, content, tmp_path, photos):
    photos(tmp_path, "ab", 2, 4)
    (tmp_path / "a" / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        count_split_sizes(tmp_path)
