"""Images in messages. Here a message's content is always text, with a `MARK` for each of its `images`."""

from collections.abc import Mapping, Sequence
from typing import Any

from asyncrl.images.reading import is_image, named_in
from asyncrl.runtime.errors import ProblemError

MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
TAG = "<image>"  # how data sets mark the place

Message = dict[str, Any]


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def holds_image_part(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return is_image_part(value) or any(map(holds_image_part, inner))


def is_place(image: Any) -> bool:
    """Of a part that names no image, and is to be filled: with the next of the row's, or with the one of this index."""
    return image is None or isinstance(image, int)


def flattened(message: Message) -> Message:
    """From content in parts, or with `images` beside it."""
    content, beside = message.get("content"), message.get("images")
    if isinstance(content, str) and (not beside or content.count(MARK) == len(beside)):
        return message
    flat = {key: value for key, value in message.items() if key != "images"}
    if isinstance(content, list | tuple):
        flat |= _joined(content)
    return _with([flat], beside)[0] if beside and isinstance(flat.get("content"), str) else flat


def images_of(messages: Sequence[Message]) -> list[Any]:
    return [image for message in messages for image in message.get("images") or ()]


def with_images_of(row: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    """A row's images, as they are once its data file has been read."""
    images = row.get("images")
    if not (images and isinstance(images, list) and all(str(each).startswith("data:image/") for each in images)):
        return messages
    return messages if images_of(messages) == images else _with(messages, images)


def as_texts(messages: Sequence[Message]) -> list[Message]:
    """For a reader that is shown no images."""
    return [
        {"role": each["role"], "content": each["content"].replace(MARK, "[image]")} if each.get("images") else each
        for each in messages
    ]


def in_parts(text: str, mark: str, image_parts: Sequence[Message]) -> list[Message]:
    first, *rest = ([{"type": "text", "text": piece}] * bool(piece) for piece in text.split(mark))
    return first + [part for image, after in zip(image_parts, rest, strict=True) for part in (image, *after)]


def _joined(parts: Sequence[Any]) -> Message:
    text, images = "", []
    for part in parts:
        if is_image(part) or is_image_part(part):
            text, source = text + MARK, named_in(part)
            images.append(part.get("index") if source is None else source)
        elif isinstance(said := part.get("text") if isinstance(part, Mapping) else part, str):
            text += said.replace(MARK, "")
        else:
            raise ProblemError("a message holds a part that is neither text nor an image.")
    return {"content": text} | ({"images": images} if images else {})


def _with(messages: list[Message], images: Sequence[Any]) -> list[Message]:
    """They go to the empty image parts, or else to the tags, or else before the user's first words."""
    if not isinstance(images, list | tuple):
        raise ProblemError('a message\'s "images" is not a list.')
    if not images_of(messages):
        messages = [_tags_as_places(each) for each in messages]
    if not images_of(messages):
        first = next((place for place, each in enumerate(messages) if each["role"] == "user"), 0)
        opened = {"content": MARK * len(images) + messages[first]["content"].replace(MARK, ""), "images": list(images)}
        return [*messages[:first], messages[first] | opened, *messages[first + 1 :]]
    places = [each for each in images_of(messages) if is_place(each)]
    order = [number if index is None else index for number, index in enumerate(places)]
    if set(order) != set(range(len(images))):
        raise ProblemError(f"it has {len(images)} images, and its messages have places for {len(places)}.")
    left = map(images.__getitem__, order)
    return [
        each | {"images": [next(left) if is_place(own) else own for own in each["images"]]}
        if each.get("images")
        else each
        for each in messages
    ]


def _tags_as_places(message: Message) -> Message:
    if message["role"] in ("system", "assistant") or not (count := message["content"].count(TAG)):
        return message
    return message | {"content": message["content"].replace(MARK, "").replace(TAG, MARK), "images": [None] * count}
