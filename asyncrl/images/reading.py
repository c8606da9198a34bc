"""From whatever names an image to its file's bytes, and from those to the pixels that a viewer shows."""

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

MAX_BYTES, MAX_PIXELS = 16 << 20, 50_000_000
_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"  # some of Pillow's others run a program
_LONGEST_PATH = 4096
_SOURCE_KEYS = "bytes", "image", "image_url", "url", "path"


class MissingImage(ProblemError):
    pass


def open_image(source: Any) -> Image.Image:
    """Upright, in sRGB, and on white where it is transparent. `source` is any that a message may hold."""
    with _opened(read_image(source).data, _name(source)) as image:
        image.load()
        with suppress(Exception):  # a viewer passes over EXIF data that it cannot read
            ImageOps.exif_transpose(image, in_place=True)
        return _flattened(image)


def read_image(source: Any, folder: Path = Path()) -> ImageChunk:
    """Only its header is checked. A path is relative to `folder`."""
    source = named_in(source) if isinstance(source, Mapping) else source
    if len(data := _bytes_of(source, folder)) > MAX_BYTES:
        raise ProblemError(f"{_name(source)} is larger than {MAX_BYTES >> 20} MB. Scale it down.")
    with _opened(data, _name(source)) as image:
        return ImageChunk(data, str(image.format).lower(), getattr(source, "expected_tokens", None))


def named_in(source: Any) -> Any:
    """What a table such as {"bytes": ..., "path": ...} or {"image_url": {"url": ...}} holds, if anything."""
    while isinstance(source, Mapping):
        given = {key: value for key, value in source.items() if _is_given(value)}
        if not given.keys() & _SOURCE_KEYS and (others := given.keys() - {"type", "index"}):
            raise ProblemError(f'an image is named by "{min(others)}". Name it by one of {", ".join(_SOURCE_KEYS)}.')
        source = next((given[key] for key in _SOURCE_KEYS if key in given), None)
    return source if _is_given(source) else None


def is_image(value: Any) -> bool:
    return isinstance(value, Image.Image | ImageChunk)


def as_url(image: ImageChunk) -> str:
    return f"data:image/{image.format};base64,{base64.b64encode(image.data).decode()}"


def viewed_url(source: Any) -> str:
    """For a program that may not read it as a viewer does."""
    return as_url(ImageChunk(_as_png(open_image(source))))


def _is_given(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str | bytes) else value is not None


def _name(source: Any) -> str:
    is_named = isinstance(source, Path) or (isinstance(source, str) and not source.startswith("data:"))
    return f'the image "{source!s:.200}"' if is_named else "an image"


def _bytes_of(source: Any, folder: Path) -> bytes:
    match source:
        case bytes():
            return source
        case ImageChunk():
            return source.data
        case Image.Image():
            with _explained(_name(source)):
                return _as_png(_flattened(ImageOps.exif_transpose(source)))
        case str() if source.startswith("data:"):
            with _explained(_name(source)):
                return base64.b64decode(source.partition(",")[2])
        case str() if source.startswith(("http://", "https://")):
            raise ProblemError(f"{_name(source)} is an address, and none is fetched. Download it, and name the file.")
        case str() if source.startswith("sha256:"):
            raise ProblemError("it has only an image's hash. Name the run's folder as data, which has the image.")
        case str() if len(source) > _LONGEST_PATH:
            raise ProblemError('an image is too long for a path. If it is base64, put "data:;base64," before it.')
        case str():
            return _file_bytes(folder / source.strip().removeprefix("file://"), _name(source))
        case Path():
            return _file_bytes(folder / source, _name(source))
    raise ProblemError(f"an image is {source!r:.60}. Give a path, a file's bytes, a data URL or a PIL image.")


def _file_bytes(path: Path, name: str) -> bytes:
    try:
        if not path.is_file():  # nor a pipe, which would never end
            raise MissingImage(f"{name} is missing: there is no file {path.absolute()!s:.300}.")
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ProblemError(f"{name} cannot be read: {error.strerror}.") from None


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Image.Image]:
    with _explained(name), Image.open(io.BytesIO(data), formats=_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise ProblemError(f"{name} has more than {MAX_PIXELS // 10**6} million pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise ProblemError(f"{name} is damaged, or is none of {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ProblemError(f"{name} is damaged: {first_line(error)}.") from None


def _flattened(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = image.convert(image.mode if image.mode in ("L", "CMYK") else "RGBA" if alpha else "RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # as a viewer does with one that is damaged
            srgb = ImageCms.createProfile("sRGB")
            colours = ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB") or colours
    flat = Image.new("RGB", image.size, "white")
    flat.paste(colours.convert("RGB"), mask=alpha)
    return flat


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow would clip at 255. Only 16 bits state their range: for the others, the brightest pixel shows it."""
    levels = np.nan_to_num(np.asarray(grey, np.float32))
    white = 65535 if ";16" in grey.mode or levels.max() > 255 else 1 if grey.mode == "F" and levels.max() <= 1 else 255
    levels = np.where(levels == grey.info.get("transparency", np.nan), white, levels)
    return Image.fromarray((levels * 255 / white).clip(0, 255).round().astype(np.uint8))


def _as_png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
