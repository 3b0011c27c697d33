"""Samples from a folder of images."""

from __future__ import annotations

import os
import pathlib

import numpy as np
from PIL import Image, ImageOps

from graph_transforms.files import user_path
from quantize.data.samples import check_limit, choose
from quantize.errors import DataError

_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_images(
    folder: str | os.PathLike[str],
    size: tuple[int, int],
    channels: int,
    scale_to: tuple[float, float],
    max_samples: int = 1024,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Reads a seeded choice of the images in a folder and its subfolders.

    Each is turned upright by its EXIF tag, then stretched to `size` (no crop, no padding) with an
    antialiased bilinear filter. Without an alpha channel, a transparent image is laid on white, or
    on black if it is all white itself. Hidden files and files of other types are skipped.

    Args:
      folder: where the images are.
      size: height and width.
      channels: 1 for grey, 3 for RGB or 4 for RGBA.
      scale_to: the values of black and of white, such as (0, 255) or (-1, 1).
      max_samples: how many to read.

    Returns:
      Float32 images of shape (count, height, width, channels), and their labels: the position of
      each image's subfolder in sorted order, or None unless all are in two or more subfolders.
    """
    check_limit(max_samples)
    if channels not in _MODES:
        raise DataError(f"Images have 1, 3 or 4 channels, not {channels}.")
    if len(size) != 2 or not all(isinstance(n, int | np.integer) and n > 0 for n in size):
        raise DataError(f"The image size must be a positive height and width, not {size}.")
    if len(scale_to) != 2 or not np.isfinite(scale_to).all() or scale_to[0] == scale_to[1]:
        raise DataError(f"Scale images to two different numbers, such as (0, 1), not {scale_to}.")
    root = user_path(folder)
    paths = _image_paths(root)
    chosen = [paths[index] for index in choose(len(paths), max_samples)]
    low, high = scale_to
    images = np.empty((len(chosen), *size, channels), np.float32)
    for image, path in zip(images, chosen):
        pixels, white = _read(root / path, size, channels)
        image[...] = pixels * (high - low) / white + low

    classes = {name: i for i, name in enumerate(sorted({path.parts[0] for path in paths}))}
    if len(classes) < 2 or any(len(path.parts) < 2 for path in paths):
        return images, None
    for subfolder in sorted(root.iterdir()):
        if subfolder.is_dir() and _is_visible(subfolder.name) and subfolder.name not in classes:
            raise DataError(
                f"{subfolder}: This folder has no image that can be read ({', '.join(_FORMATS)}), "
                "so the classes after it would get the wrong numbers. Convert its images, or "
                "remove it if it is no class."
            )
    return images, np.array([classes[path.parts[0]] for path in chosen])


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _image_paths(root: pathlib.Path) -> list[pathlib.Path]:
    if not root.exists():
        raise FileNotFoundError(f"The image folder {str(root)!r} does not exist.")
    suffixes = {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS
    }
    paths = []
    visited = set()
    for parent, folders, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in sorted(folders)
            if _is_visible(name) and os.path.realpath(os.path.join(parent, name)) not in visited
        ]
        found = [pathlib.Path(parent, name) for name in sorted(names) if _is_visible(name)]
        paths += [path.relative_to(root) for path in found if path.suffix.lower() in suffixes]
    if not paths:
        raise DataError(f"{root}: This is not a folder with images ({', '.join(_FORMATS)}).")
    return paths


def _flattened(image: Image.Image) -> Image.Image:
    """Dropping the alpha channel would show colours that no viewer does, or blank a drawing."""
    on_white, on_black = (
        Image.alpha_composite(Image.new("RGBA", image.size, colour), image)
        for colour in ("white", "black")
    )
    return on_black if np.asarray(on_white).min() == 255 else on_white


def _read(path: pathlib.Path, size: tuple[int, int], channels: int) -> tuple[np.ndarray, int]:
    """Returns an image's pixels, with a channel axis, and the value of white."""
    try:
        with Image.open(path, formats=_FORMATS) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode == "F":
                raise ValueError("its pixels are floats, which have no value for white")
            # Pillow would clip 16-bit grey to 8 bits.
            is_deep = image.mode.startswith("I")
            if image.has_transparency_data and channels < 4 and not is_deep:
                image = _flattened(image.convert("RGBA"))
            image = image.convert("F" if is_deep else _MODES[channels])
            resized = image.resize(size[::-1], Image.Resampling.BILINEAR)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{path}: This image cannot be read ({error}). Remove it.") from error
    pixels = np.atleast_3d(np.asarray(resized, np.float64))
    if not is_deep:
        return pixels, 255
    pixels = np.repeat(pixels, channels, axis=-1)
    pixels[..., 3:] = 65535
    return pixels, 65535
