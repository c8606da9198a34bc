"""Images are read as an image viewer would show them, and a bad one is refused with its cause."""

import base64
import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from asyncrl import open_image
from asyncrl.images import reading
from asyncrl.images.chunks import ImageChunk, restored, with_image_indices
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import EncodedTextChunk, ModelInput
from tests.tiny_vision import image_bytes, noise_image


def palette_with_a_clear_entry():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 255, 0, 0])
    return image_bytes(image, "GIF", transparency=1, optimize=False)


def with_red_and_green_swapped():
    """Returns a red image whose colour profile is sRGB with the red and green primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")
    return image_bytes(Image.new("RGB", (8, 8), "red"), icc_profile=swapped)


COLOURS = {
    "grey": (image_bytes(Image.new("L", (8, 8), 100)), (100, 100, 100)),
    "grey in 16 bits": (image_bytes(Image.fromarray(np.full((8, 8), 100 * 257, np.uint16))), (100, 100, 100)),
    "grey as floats": (image_bytes(Image.new("F", (8, 8), 100), "TIFF"), (100, 100, 100)),
    "grey as integers": (image_bytes(Image.new("I", (8, 8), 100), "TIFF"), (100, 100, 100)),
    "clear in 16 bits": (image_bytes(Image.new("I;16", (8, 8), 0), transparency=0), (255, 255, 255)),
    "one bit": (image_bytes(Image.new("1", (8, 8), 1), "BMP"), (255, 255, 255)),
    "clear over black": (image_bytes(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
    "half clear": (image_bytes(Image.new("RGBA", (8, 8), (255, 0, 0, 128)), "WEBP", lossless=True), (255, 127, 127)),
    "clear grey": (image_bytes(Image.new("LA", (8, 8), (0, 0))), (255, 255, 255)),
    "clear palette entry": (palette_with_a_clear_entry(), (255, 255, 255)),
    "CMYK JPEG": (image_bytes(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
    "CMYK TIFF": (image_bytes(Image.new("CMYK", (8, 8), (0, 0, 0, 255)), "TIFF"), (0, 0, 0)),
    "colour profile": (with_red_and_green_swapped(), (0, 255, 0)),
    "damaged profile": (image_bytes(Image.new("RGB", (8, 8), "red"), icc_profile=b"junk"), (255, 0, 0)),
    "damaged EXIF": (image_bytes(Image.new("RGB", (8, 8), "red"), exif=b"Exif\0\0junk"), (255, 0, 0)),
}


@pytest.mark.parametrize("name", COLOURS)
def test_colours_are_those_that_a_viewer_shows(name):
    data, colour = COLOURS[name]
    for source in (data, reading.viewed_url(data)):
        image = open_image(source)
        assert image.mode == "RGB"
        assert image.getpixel((4, 4)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_photo_that_was_taken_sideways_is_upright_and_turned_only_once(format):
    image = Image.new("RGB", (40, 20), "blue")
    image.paste("red", (0, 0, 20, 20))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # This is a quarter turn clockwise, which takes the left to the top.
    data = image_bytes(image, format, exif=exif)
    for source in (data, Image.open(io.BytesIO(data)), reading.viewed_url(data)):
        upright = open_image(source)
        assert upright.size == (20, 40)
        assert upright.getpixel((10, 5)) == pytest.approx((255, 0, 0), abs=8)


def test_every_way_to_name_an_image_gives_its_file(tmp_path):
    data = noise_image(0)
    (tmp_path / "a.png").write_bytes(data)
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    sources = [
        data,
        url,
        "a.png",
        tmp_path / "a.png",
        {"bytes": data, "path": "gone"},
        {"bytes": None, "path": "a.png"},
        {"type": "image_url", "image_url": {"url": url}},
        ImageChunk(data),
    ]
    for source in sources:
        assert reading.read_image(source, tmp_path).data == data


def claiming_size(width, height):
    """Returns a small PNG whose header claims another size."""
    data = noise_image(0)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


FAULTS = {
    "empty": (b"", "is damaged.*PNG"),
    "a page": (b"<html>Not found</html>", "is damaged.*PNG"),
    "PostScript": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "is damaged.*PNG"),
    "cut short": (noise_image(0)[:300], "is damaged: "),
    "many pixels": (claiming_size(8000, 8000), "has more than 50 million pixels"),
    "past Pillow's own limit": (claiming_size(60_000, 60_000), "has more than 50 million pixels"),
    "many bytes": (noise_image(0) + bytes(reading.MAX_BYTES), "is larger than 16 MB"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_bad_file_is_named_with_the_cause(tmp_path, name):
    data, cause = FAULTS[name]
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(ProblemError, match=f'a.png" {cause}'):
        open_image(tmp_path / "a.png")


def test_path_that_is_no_regular_file_is_never_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for source in (tmp_path / "pipe", tmp_path, "a\0b"):
        with pytest.raises(ProblemError, match="is missing"):
            open_image(source)


def test_web_address_is_not_fetched():
    with pytest.raises(ProblemError, match="none is fetched"):
        open_image("http://127.0.0.1:1/a.png")


@pytest.fixture
def prompt():
    """A prompt that shows an image of three tokens twice, and then one of two tokens."""
    first = ImageChunk(b"a", "png", 3)
    second = ImageChunk(b"b", "png", 2)
    return ModelInput((EncodedTextChunk((1, 2)), first, first, second, EncodedTextChunk((0,))))


def test_images_survive_a_list_of_tokens(prompt):
    assert ModelInput.from_ints(prompt.to_ints()) == prompt


def test_images_are_sent_as_negative_indices_and_restored(prompt):
    indices = {}
    sent = with_image_indices(prompt.to_ints(), indices)
    assert sent == [1, 2, -1, -1, -1, -1, -1, -1, -2, -2, 0]
    assert ModelInput.from_ints(restored(sent, list(indices))) == prompt


def test_tokens_may_end_within_an_image(prompt):
    tokens = prompt.to_ints()
    indices = {}
    sent = with_image_indices(tokens, indices)
    prefix = restored(sent[:6], list(indices))
    assert ModelInput.from_ints(prefix).to_ints() == tokens[:6]


def test_tokens_may_not_begin_within_an_image(prompt):
    with pytest.raises(ProblemError, match="within an image"):
        ModelInput.from_ints(prompt.to_ints()[3:])
