"""Images in a row. They travel in it as data URLs, so that a worker needs no copy of the files."""

import hashlib
import json
import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from asyncrl.images.messages import is_image_part
from asyncrl.images.reading import MissingImage, as_url, named_in, read_image
from asyncrl.runtime.errors import ProblemError

_ROW_BYTES = 24 << 20  # as base64 they fit a message
_URL = re.compile(r'(?<=")data:(?:image/\w+|application/octet-stream);base64,([A-Za-z0-9+/=]+)(?=")')
_HINT = re.compile(r"<image ?\d*>|\Adata:(image|application)/|\A\S*\.(png|jpe?g|webp|gif|bmp|tiff?)\Z", re.IGNORECASE)
_HASH = re.compile(r'(?<=")sha256:([0-9a-f]{64})(?=")')


def loaded(row: dict[str, Any], folder: Path, fields: Sequence[str], sees: bool) -> dict[str, Any]:
    """The images that `fields` name are gathered under "images". Those in messages stay where they are.

    A model that `sees` is not left blind by a row whose image stands in another field.
    """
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
            own = [load(source) for key in ("image", "images") for source in _listed(value.get(key))]
            rest = {key: within(inner) for key, inner in value.items() if key not in ("image", "images")}
            return rest | {"images": own} if own else rest
        return list(map(within, value)) if isinstance(value, list) else value

    images = list[str]()
    try:
        for sources in (_listed(_at(row, field)) for field in fields):
            if not (images and all(str(each).startswith("sha256:") for each in sources)):  # as a run prints a row
                own = list(map(load, sources))
                images += own * (own != images)
    except MissingImage as error:
        raise ProblemError(f"{error} If that field is no image, set image_fields = [].") from None
    named = {"images", *map(str.lower, fields)}
    kept = {key: within(v) for key, v in row.items() if key.strip().lower() not in named or "data:" not in str(v)[:40]}
    if sees and fields and not size and (hint := next((key for key in row if _hints_at_image(row[key])), None)):
        raise ProblemError(
            f'"{hint}" speaks of an image, and {" or ".join(fields)} names none. Set image_fields to the field that '
            "does, or to [] to show the model none."
        )
    return kept | {"images": images} if images else kept


def carried(row_json: str) -> dict[str, bytes]:
    """By hash."""
    return {hashlib.sha256(data).hexdigest(): data for data in map(_decoded, _URL.finditer(row_json))}


def abridged(row_json: str) -> str:
    """With each image's hash in its place."""
    return _URL.sub(lambda match: f"sha256:{hashlib.sha256(_decoded(match)).hexdigest()}", row_json)


def unabridged(row_json: str, images: Mapping[str, bytes]) -> str:
    return _HASH.sub(lambda match: as_url(read_image(images[match[1]])) if match[1] in images else match[0], row_json)


def _at(row: Any, field: str) -> Any:
    """In any letter case, and within another field after a dot."""
    lowered = {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    outer, dot, inner = field.partition(".")
    return lowered.get(field.lower(), _at(lowered.get(outer.lower()), inner) if dot else None)


def _listed(value: Any) -> list[Any]:
    """A table's cell may hold a list as JSON."""
    if isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value):
        with suppress(ValueError):
            value = json.loads(value)
    return [each for each in map(named_in, value if isinstance(value, list) else [value]) if each is not None]


def _hints_at_image(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_hints_at_image, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_HINT.search(value))


def _decoded(url: re.Match[str]) -> bytes:
    with suppress(ValueError):
        return b64decode(url[1])
    return url[1].encode()
