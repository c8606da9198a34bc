"""Images in a row. They travel in it as data URLs, so that a worker needs no copy of the files."""

import hashlib
import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from asyncrl.errors import ProblemError
from asyncrl.images.messages import is_image_part
from asyncrl.images.reading import MissingImage, as_url, named_in, read_image

_ROW_BYTES = 24 << 20  # as base64 they fit a message
_URL = re.compile(r'(?<=")data:(?:image/\w+|application/octet-stream);base64,([A-Za-z0-9+/=]+)(?=")')
_HASH = re.compile(r'(?<=")sha256:([0-9a-f]{64})(?=")')


def loaded(row: dict[str, Any], folder: Path, fields: Sequence[str]) -> dict[str, Any]:
    """The images that `fields` name are gathered under "images". Those in messages stay where they are."""
    size = 0

    def load(source: Any) -> str:
        nonlocal size
        image = read_image(source, folder)
        if (size := size + len(image.data)) > _ROW_BYTES:
            raise ProblemError(f"its images are larger than {_ROW_BYTES >> 20} MB in all. Scale them down.")
        return as_url(image)

    def within(value: Any) -> Any:
        if is_image_part(value) and (source := named_in(value)) is not None:
            return {"type": "image", "image": load(source)}
        if isinstance(value, dict) and "role" in value:
            own = {"images": list(map(load, _listed(value["images"])))} if value.get("images") else {}
            return value | own | ({"content": within(value["content"])} if "content" in value else {})
        return list(map(within, value)) if isinstance(value, list) else value

    keys = [key for field in fields for key in row if key.strip().lower() == field.lower()]
    try:
        images = [load(source) for key in keys for source in _listed(row[key])]
    except ProblemError as error:
        advice = " If that field is no image, set image_fields = []." * isinstance(error, MissingImage)
        raise ProblemError(f"{error}{advice}") from None
    embedded = {key for key in (*keys, *row.keys() & {"images"}) if "data:" in str(row[key])[:40]}
    rest = {key: within(value) for key, value in row.items() if key not in embedded}
    return rest | {"images": images} if images else rest


def carried(row_json: str) -> dict[str, bytes]:
    """By hash."""
    return {hashlib.sha256(data).hexdigest(): data for data in map(_decoded, _URL.finditer(row_json))}


def abridged(row_json: str) -> str:
    """With each image's hash in its place."""
    return _URL.sub(lambda match: f"sha256:{hashlib.sha256(_decoded(match)).hexdigest()}", row_json)


def unabridged(row_json: str, images: Mapping[str, bytes]) -> str:
    return _HASH.sub(lambda match: as_url(read_image(images[match[1]])) if match[1] in images else match[0], row_json)


def _listed(value: Any) -> list[Any]:
    sources = map(named_in, value if isinstance(value, list) else [value])
    return [each.strip() if isinstance(each, str) else each for each in sources if each not in (None, "")]


def _decoded(url: re.Match[str]) -> bytes:
    with suppress(ValueError):
        return b64decode(url[1])
    return url[1].encode()
