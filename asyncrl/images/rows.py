"""Embeds a row's images in the row as data URLs, so that a worker needs no copy of the image files."""

import hashlib
import json
import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from asyncrl.images.messages import is_image_part
from asyncrl.images.reading import MissingImage, as_url, read_image, unwrap_source
from asyncrl.runtime.errors import ProblemError

_MAX_ROW_BYTES = 24 << 20  # In base64, this many bytes still fit in one protocol message.
_DATA_URL = re.compile(r'(?<=")data:(?:image/\w+|application/octet-stream);base64,([A-Za-z0-9+/=]+)(?=")')
# This matches text that suggests an image: an <image> tag, a data URL, or the name of an image file.
_IMAGE_HINT = re.compile(
    r"<image ?\d*>|\Adata:(image|application)/|\A\S*\.(png|jpe?g|webp|gif|bmp|tiff?)\Z", re.IGNORECASE
)
_IMAGE_HASH = re.compile(r'(?<=")sha256:([0-9a-f]{64})(?=")')


def loaded(row: dict[str, Any], folder: Path, fields: Sequence[str], sees: bool) -> dict[str, Any]:
    """Returns the row with each of its images as a data URL. Paths are relative to `folder`.

    The images in `fields` are gathered under "images", and those in messages stay in their messages. `sees` says that
    the model takes images. A row that then seems to have its image in some other field is refused, since the model
    would silently be trained without it.
    """
    embedder = _ImageEmbedder(folder)
    images = embedder.embed_fields(row, fields)

    image_keys = {"images", *map(str.lower, fields)}
    embedded = {}
    for key, value in row.items():
        is_gathered_already = key.strip().lower() in image_keys and "data:" in str(value)[:40]
        if not is_gathered_already:
            embedded[key] = embedder.embed_messages(value)

    if sees and fields and not embedder.total_bytes:
        _refuse_overlooked_image(row, fields)
    if images:
        embedded["images"] = images
    return embedded


class _ImageEmbedder:
    """Reads the images of one row as data URLs, and limits their total size."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.total_bytes = 0

    def embed_fields(self, row: dict[str, Any], fields: Sequence[str]) -> list[str]:
        """Returns the images in the fields. A field that only repeats the earlier fields' images adds nothing."""
        images: list[str] = []
        try:
            for field in fields:
                sources = _sources_in(_field_value(row, field))
                # A row that a run has printed holds the hashes of its images beside the field that names them.
                if images and all(str(source).startswith("sha256:") for source in sources):
                    continue
                urls = [self._embed(source) for source in sources]
                if urls != images:
                    images += urls
        except MissingImage as error:
            raise ProblemError(f"{error} If that field is no image, set image_fields = [].") from None
        return images

    def embed_messages(self, value: Any) -> Any:
        """Returns the value with the images of any messages and content parts in it embedded."""
        if is_image_part(value):
            source = unwrap_source(value)
            if source is not None:
                return {"type": "image", "image": self._embed(source)}
        if isinstance(value, dict) and "role" in value:
            urls = [self._embed(source) for key in ("image", "images") for source in _sources_in(value.get(key))]
            rest = {key: self.embed_messages(inner) for key, inner in value.items() if key not in ("image", "images")}
            return rest | {"images": urls} if urls else rest
        if isinstance(value, list):
            return [self.embed_messages(inner) for inner in value]
        return value

    def _embed(self, source: Any) -> str:
        image = read_image(source, self._folder)
        self.total_bytes += len(image.data)
        if self.total_bytes > _MAX_ROW_BYTES:
            raise ProblemError(f"its images are larger than {_MAX_ROW_BYTES >> 20} MB in all. Scale them down.")
        return as_url(image)


def _refuse_overlooked_image(row: dict[str, Any], fields: Sequence[str]) -> None:
    if key := next((key for key in row if _hints_at_image(row[key])), None):
        raise ProblemError(
            f'"{key}" speaks of an image, and {" or ".join(fields)} names none. Set image_fields to the field that '
            "does, or to [] to show the model none."
        )


def embedded_images(row_json: str) -> dict[str, bytes]:
    """Returns the bytes of each image that is embedded in the row, by their SHA-256."""
    images = [_url_bytes(url) for url in _DATA_URL.finditer(row_json)]
    return {hashlib.sha256(data).hexdigest(): data for data in images}


def abridged(row_json: str) -> str:
    """Returns the row with each embedded image replaced by its hash."""

    def as_hash(url: re.Match[str]) -> str:
        return f"sha256:{hashlib.sha256(_url_bytes(url)).hexdigest()}"

    return _DATA_URL.sub(as_hash, row_json)


def unabridged(row_json: str, images: Mapping[str, bytes]) -> str:
    """Returns the row with each image hash replaced by its data URL. A hash that `images` lacks stays as it is."""

    def as_data_url(match: re.Match[str]) -> str:
        digest = match[1]
        return as_url(read_image(images[digest])) if digest in images else match[0]

    return _IMAGE_HASH.sub(as_data_url, row_json)


def _field_value(row: Any, field: str) -> Any:
    """Returns a field's value, or None. Letter case is ignored, and "outer.inner" reaches into a nested field."""
    if not isinstance(row, dict):
        return None
    lowered = {key.strip().lower(): value for key, value in row.items()}
    if field.lower() in lowered:
        return lowered[field.lower()]
    outer, dot, inner = field.partition(".")
    return _field_value(lowered.get(outer.lower()), inner) if dot else None


def _sources_in(value: Any) -> list[Any]:
    """Returns the image sources in a field, which holds one, a list, or a list as JSON in a table's cell."""
    if isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value):
        with suppress(ValueError):
            value = json.loads(value)
    entries = value if isinstance(value, list) else [value]
    sources = [unwrap_source(entry) for entry in entries]
    return [source for source in sources if source is not None]


def _hints_at_image(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_hints_at_image, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_IMAGE_HINT.search(value))


def _url_bytes(url: re.Match[str]) -> bytes:
    """Returns the bytes in a data URL, or its own text if that is not valid base64."""
    with suppress(ValueError):
        return b64decode(url[1])
    return url[1].encode()
