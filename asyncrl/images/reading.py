"""Reads an image's bytes from a path, a data URL or an object, and decodes them as an image viewer would."""

import base64
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from asyncrl.images.chunks import ImageChunk
from asyncrl.runtime.errors import ProblemError, first_line

MAX_BYTES = 16 << 20
MAX_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow runs an external program for some other formats.
_LONGEST_PATH = 4096
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")


class MissingImage(ProblemError):
    """There is no file at an image's path."""


def open_image(source: Any) -> Image.Image:
    """Returns the image's pixels: upright, in sRGB, and white where the image is transparent."""
    with _open_checked(read_image(source).data, _describe(source)) as image:
        image.load()
        with suppress(Exception):  # A viewer also ignores EXIF data that it cannot read.
            ImageOps.exif_transpose(image, in_place=True)
        return _to_srgb_on_white(image)


def read_image(source: Any, folder: Path = Path()) -> ImageChunk:
    """Returns the image's bytes, after checking only their size and header. A path is relative to `folder`."""
    if isinstance(source, Mapping):
        source = unwrap_source(source)
    data = _bytes_of(source, folder)
    if len(data) > MAX_BYTES:
        raise ProblemError(f"{_describe(source)} is larger than {MAX_BYTES >> 20} MB. Scale it down.")
    with _open_checked(data, _describe(source)) as image:
        return ImageChunk(data, str(image.format).lower(), getattr(source, "expected_tokens", None))


def unwrap_source(source: Any) -> Any:
    """Returns what a dict such as {"bytes": ..., "path": ...} or {"image_url": {"url": ...}} holds, or None."""
    while isinstance(source, Mapping):
        given = {key: value for key, value in source.items() if _is_given(value)}
        source_keys = [key for key in _SOURCE_KEYS if key in given]
        if not source_keys:
            if unknown := given.keys() - {"type", "index"}:
                choices = ", ".join(_SOURCE_KEYS)
                raise ProblemError(f'an image is named by "{min(unknown)}". Name it by one of {choices}.')
            return None
        source = given[source_keys[0]]
    return source if _is_given(source) else None


def is_image(value: Any) -> bool:
    return isinstance(value, Image.Image | ImageChunk)


def as_url(image: ImageChunk) -> str:
    """Returns the image's bytes, unchanged, as a data URL."""
    return f"data:image/{image.format};base64,{base64.b64encode(image.data).decode()}"


def viewed_url(source: Any) -> str:
    """Returns the decoded image as a PNG data URL, for a server that may ignore EXIF, colour profiles or alpha."""
    png = _as_png(open_image(source))
    return as_url(ImageChunk(png))


def _is_given(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str | bytes) else value is not None


def _describe(source: Any) -> str:
    """Returns the words with which an error refers to this image."""
    is_named = isinstance(source, Path) or (isinstance(source, str) and not source.startswith("data:"))
    return f'the image "{source!s:.200}"' if is_named else "an image"


def _bytes_of(source: Any, folder: Path) -> bytes:
    match source:
        case bytes():
            return source
        case ImageChunk():
            return source.data
        case Image.Image():
            with _as_problem_errors(_describe(source)):
                upright = ImageOps.exif_transpose(source)
                return _as_png(_to_srgb_on_white(upright))
        case str() if source.startswith("data:"):
            with _as_problem_errors(_describe(source)):
                return base64.b64decode(source.partition(",")[2])
        case str() if source.startswith(("http://", "https://")):
            raise ProblemError(
                f"{_describe(source)} is an address, and none is fetched. Download it, and name the file."
            )
        case str() if source.startswith("sha256:"):
            raise ProblemError("it has only an image's hash. Name the run's folder as data, which has the image.")
        case str() if len(source) > _LONGEST_PATH:
            raise ProblemError('an image is too long for a path. If it is base64, put "data:;base64," before it.')
        case str():
            return _read_file(folder / source.strip().removeprefix("file://"), _describe(source))
        case Path():
            return _read_file(folder / source, _describe(source))
    raise ProblemError(f"an image is {source!r:.60}. Give a path, a file's bytes, a data URL or a PIL image.")


def _read_file(path: Path, name: str) -> bytes:
    try:
        if not path.is_file():  # This also refuses a pipe, which might never end.
            raise MissingImage(f"{name} is missing: there is no file {path.absolute()!s:.300}.")
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ProblemError(f"{name} cannot be read: {error.strerror}.") from None


@contextmanager
def _open_checked(data: bytes, name: str) -> Iterator[Image.Image]:
    """Opens the image without decoding it, and refuses one with too many pixels."""
    with _as_problem_errors(name), Image.open(io.BytesIO(data), formats=_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def _as_problem_errors(name: str) -> Iterator[None]:
    """Turns any failure to decode the image called `name` into a `ProblemError`."""
    try:
        yield
    except Image.DecompressionBombError:
        raise ProblemError(f"{name} has more than {MAX_PIXELS // 10**6} million pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise ProblemError(f"{name} is damaged, or is none of {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise many types of error.
        raise ProblemError(f"{name} is damaged: {first_line(error)}.") from None


def _to_srgb_on_white(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None

    mode = "RGBA" if alpha else "RGB"
    if image.mode in ("L", "CMYK"):  # The colour profile describes this mode, so it must be applied in this mode.
        mode = image.mode
    colours = image.convert(mode)
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # A viewer also ignores a damaged profile.
            srgb = ImageCms.createProfile("sRGB")
            colours = ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB") or colours

    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(colours.convert("RGB"), mask=alpha)
    return canvas


def _to_8_bits(grey: Image.Image) -> Image.Image:
    """Rescales an integer or float greyscale image, which Pillow would clip at 255.

    Only the 16-bit modes state their range. For the other modes it is inferred from the brightest pixel.
    """
    levels = np.nan_to_num(np.asarray(grey, np.float32))
    if ";16" in grey.mode or levels.max() > 255:
        white = 65535
    elif grey.mode == "F" and levels.max() <= 1:
        white = 1
    else:
        white = 255
    levels = np.where(levels == grey.info.get("transparency", np.nan), white, levels)
    scaled = (levels * 255 / white).clip(0, 255).round()
    return Image.fromarray(scaled.astype(np.uint8))


def _as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
