"""Converts an image file, in any mode that Pillow reads, to an EXIF-oriented RGB square."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

IntensityRange = tuple[float, float]

# Transparent pixels become grey, which contrasts with both dark and light content.
_BACKGROUND = (128, 128, 128, 255)
_EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_INTEGER_WHITE_LEVELS, _FLOAT_WHITE_LEVELS = (2**8, 2**12, 2**16), (1, 2**8, 2**16)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except Exception as error:  # Pillow's decoders raise many exception types
        raise ValueError(f"The image {path} cannot be read ({error}). Replace, convert or remove it.") from error


def _has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def compute_intensity_ranges(files: Sequence[Path]) -> dict[str, IntensityRange]:
    """Returns the black and white levels for each greyscale mode of more than eight bits.

    Such files do not record their range. One range for all `files` keeps their brightness comparable.
    """
    extremes: dict[str, list[float]] = {}
    for path in files:
        with _open_image(path) as image:
            if _has_high_bit_depth(image):
                values = np.asarray(image)
                finite = values[np.isfinite(values)]
                extremes.setdefault(image.mode, []).extend([float(finite.min()), float(finite.max())])
    return {mode: _infer_intensity_range(mode, min(values), max(values)) for mode, values in extremes.items()}


def _infer_intensity_range(mode: str, minimum: float, maximum: float) -> IntensityRange:
    for white_level in _FLOAT_WHITE_LEVELS if mode == "F" else _INTEGER_WHITE_LEVELS:
        if minimum >= 0 and maximum <= white_level:
            return 0, white_level
    return minimum, max(maximum, np.nextafter(minimum, np.inf))


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the other fields back, which fails if one is malformed."""
    image.load()  # Pillow applies a TIFF's orientation on load
    try:
        transposition = _EXIF_TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the pixels are intact, so unreadable metadata is ignored
        transposition = None
    return image if transposition is None else image.transpose(transposition)


def decode_center_crop(path: Path, size: int, ranges: Mapping[str, IntensityRange]) -> bytes:
    """Returns the image's resized center crop, as the bytes of a (size, size, 3) array."""
    with _open_image(path) as source_image:
        source_image.draft("RGB", (2 * size, 2 * size))  # JPEG can skip the detail that resizing would drop
        image = _apply_exif_orientation(source_image)
        if _has_high_bit_depth(image):  # convert would clip, not scale
            black, white = ranges[image.mode]
            levels = 256 * (np.asarray(image, np.float64) - black) / (white - black)
            image = Image.fromarray(np.nan_to_num(levels).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, _BACKGROUND), image.convert("RGBA"))
        return ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.BILINEAR).tobytes()
