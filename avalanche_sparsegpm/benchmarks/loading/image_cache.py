"""Decodes images once into a cache file of fixed-size arrays, which is then memory-mapped."""

import logging
import os
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image
from tqdm import tqdm
from xxhash import xxh3_128

from ...atomic_write import replace_atomically
from ...cache_directory import get_cache_directory
from ...checksums import compute_checksum
from .image_preprocessing import compute_intensity_ranges, decode_center_crop

_LOG = logging.getLogger(__name__)
_DECODE_CHUNK_SIZE, _CACHE_VERSION = 256, 2
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir")
_UNDECODABLE_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")  # Pillow only identifies these
_PLUGIN_EXTENSIONS = (".heic", ".heif", ".jxl")  # images that need a Pillow plugin, and must not be skipped


@cache
def _get_decodable_formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _UNDECODABLE_FORMATS]


def _is_image(path: Path) -> bool:
    """Checks the extension first, so that a corrupt image raises an error later, and then the content."""
    suffix = path.suffix.lower()
    if suffix in _PLUGIN_EXTENSIONS or Image.registered_extensions().get(suffix) in _get_decodable_formats():
        return True
    try:
        with Image.open(path, formats=_get_decodable_formats()):
            return True
    except Exception:  # a decoder may raise any exception on a file of another format
        return False


def iterate_visible_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the files under `directory` recursively, except hidden ones such as macOS's ._ metadata files."""
    if (resolved_path := directory.resolve()) in ancestors:  # a symbolic link cycle
        return
    with os.scandir(directory) as scanner:
        entries = sorted(scanner, key=lambda entry: unicodedata.normalize("NFC", entry.name))
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES:
            continue
        if entry.is_dir():
            yield from iterate_visible_files(Path(entry), (*ancestors, resolved_path))
        elif entry.is_file() or entry.is_symlink():
            yield Path(entry)


def list_image_files(directory: Path, skipped: list[Path] | None = None) -> list[Path]:
    """Returns the image files under `directory`, and appends its other files to `skipped`."""
    images = []
    for path in iterate_visible_files(directory):
        if _is_image(path):
            images.append(path)
        elif skipped is not None:
            skipped.append(path)
    return images


def _write_cache(path: Path, files: Sequence[Path], size: int) -> None:
    """Writes the decoded pixels to `path`, followed by their checksum."""
    decode, digest = partial(decode_center_crop, size=size, ranges=compute_intensity_ranges(files)), xxh3_128()
    progress = tqdm(total=len(files), desc="Decoding images", unit="image", delay=2, leave=False, disable=None)
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("wb") as output_file,
        ThreadPoolExecutor() as pool,
        progress,
    ):
        for start in range(0, len(files), _DECODE_CHUNK_SIZE):
            for pixels in pool.map(decode, files[start : start + _DECODE_CHUNK_SIZE]):
                output_file.write(pixels)
                digest.update(pixels)
                progress.update()
        output_file.write(digest.digest())


def _is_cache_valid(path: Path, byte_count: int) -> bool:
    if path.stat().st_size != byte_count + xxh3_128().digest_size:
        return False
    content = np.memmap(path, np.uint8, "r")
    return xxh3_128(content[:byte_count].data).digest() == content[byte_count:].tobytes()


def _get_file_signature(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    # Copy tools can preserve mtime, but not ctime.
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def load_decoded_images(files: Sequence[Path], size: int) -> np.ndarray:
    """Returns the center crops of `files`, as a memory-mapped uint8 array of shape (n, size, size, 3)."""
    key = compute_checksum([_CACHE_VERSION, size, repr([_get_file_signature(path) for path in files])])
    path = get_cache_directory() / f"{key}.rgb"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if path.exists() and not _is_cache_valid(path, len(files) * size * size * 3):
            _LOG.warning("The image cache %s is corrupt, so the images are decoded again.", path)
            path.unlink()
        if not path.exists():
            _write_cache(path, files, size)
        return np.memmap(path, np.uint8, "r", shape=(len(files), size, size, 3))
