"""Represents images in chat messages.

Inside asyncrl a message's `content` is always a string. It holds one `MARK` for each entry of the message's `images`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from asyncrl.images.reading import is_image, unwrap_source
from asyncrl.runtime.errors import ProblemError

MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
TAG = "<image>"  # This is how data sets mark an image's place in their text.

Message = dict[str, Any]


def is_image_part(part: Any) -> bool:
    """Returns whether this is a content part for an image, in transformers' or OpenAI's format."""
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def holds_image_part(value: Any) -> bool:
    """Returns whether there is an image part anywhere within nested lists and dicts."""
    if is_image_part(value):
        return True
    if isinstance(value, dict):
        return any(map(holds_image_part, value.values()))
    return isinstance(value, list) and any(map(holds_image_part, value))


def is_place(image: Any) -> bool:
    """Returns whether an entry of a message's `images` is a placeholder for one of the row's images.

    None stands for the row's next image, and an integer for the image with that index.
    """
    return image is None or isinstance(image, int)


def flattened(message: Message) -> Message:
    """Returns the message in the internal form. It may come with content in parts, or with unmarked `images`."""
    content = message.get("content")
    images = message.get("images")
    if isinstance(content, str) and _marks_each(content, images):
        return message
    flat = {key: value for key, value in message.items() if key != "images"}
    if isinstance(content, list | tuple):
        flat |= _join_parts(content)
    if images and isinstance(flat.get("content"), str):
        return _attach_images([flat], images)[0]
    return flat


def images_of(messages: Sequence[Message]) -> list[Any]:
    """Returns the images of all the messages, in order."""
    return [image for message in messages for image in message.get("images") or ()]


def with_images_of(row: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    """Returns the messages with the row's images attached, if the row has a list of data URLs under "images"."""
    images = row.get("images")
    if not (images and isinstance(images, list)):
        return messages
    if not all(str(image).startswith("data:image/") for image in images):
        return messages
    if images_of(messages) == images:
        return messages
    return _attach_images(messages, images)


def as_texts(messages: Sequence[Message]) -> list[Message]:
    """Returns the messages with "[image]" in place of each image, for a model that reads only text."""
    texts = []
    for message in messages:
        if message.get("images"):
            others = {key: value for key, value in message.items() if key != "images"}
            texts.append(others | {"content": message["content"].replace(MARK, "[image]")})
        else:
            texts.append(message)
    return texts


def in_parts(text: str, mark: str, image_parts: Sequence[Message]) -> list[Message]:
    """Returns the text as a list of content parts, with the next of `image_parts` in place of each `mark`."""
    first, *rest = text.split(mark)
    parts: list[Message] = [{"type": "text", "text": first}] if first else []
    for image_part, following in zip(image_parts, rest, strict=True):
        parts.append(image_part)
        if following:
            parts.append({"type": "text", "text": following})
    return parts


def _marks_each(content: str, images: Any) -> bool:
    """Returns whether the text has a place for each image, which is also true if there are none."""
    if not images:
        return True
    return isinstance(images, list | tuple) and content.count(MARK) == len(images)


def _join_parts(parts: Sequence[Any]) -> Message:
    """Returns the `content` and the `images` that a list of content parts amounts to."""
    content = ""
    images = []
    for part in parts:
        if is_image(part) or is_image_part(part):
            source = unwrap_source(part)
            content += MARK
            images.append(part.get("index") if source is None else source)
            continue
        text = part.get("text") if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            raise ProblemError("a message holds a part that is neither text nor an image.")
        content += text.replace(MARK, "")
    return {"content": content, "images": images} if images else {"content": content}


def _attach_images(messages: list[Message], images: Sequence[Any]) -> list[Message]:
    """Puts the images into empty image parts, or else at `<image>` tags, or else before the first user text."""
    if not isinstance(images, list | tuple):
        raise ProblemError('a message\'s "images" is not a list.')
    if not images_of(messages):
        messages = [_tags_to_placeholders(message) for message in messages]
    if images_of(messages):
        return _fill_placeholders(messages, images)

    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
    content = MARK * len(images) + messages[first]["content"].replace(MARK, "")
    with_images = messages[first] | {"content": content, "images": list(images)}
    return [*messages[:first], with_images, *messages[first + 1 :]]


def _fill_placeholders(messages: list[Message], images: Sequence[Any]) -> list[Message]:
    """Replaces each placeholder with its image. Every image must be used."""
    placeholders = [entry for entry in images_of(messages) if is_place(entry)]
    order = [position if index is None else index for position, index in enumerate(placeholders)]
    if set(order) != set(range(len(images))):
        raise ProblemError(f"it has {len(images)} images, and its messages have places for {len(placeholders)}.")
    remaining = (images[index] for index in order)
    filled = []
    for message in messages:
        if message.get("images"):
            entries = [next(remaining) if is_place(entry) else entry for entry in message["images"]]
            filled.append(message | {"images": entries})
        else:
            filled.append(message)
    return filled


def _tags_to_placeholders(message: Message) -> Message:
    """Turns each `<image>` tag into a placeholder. In a system or assistant message a tag is only text."""
    if message["role"] in ("system", "assistant"):
        return message
    count = message["content"].count(TAG)
    if not count:
        return message
    content = message["content"].replace(MARK, "").replace(TAG, MARK)
    return message | {"content": content, "images": [None] * count}
