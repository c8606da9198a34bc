"""Follows images from a data file to the prompt that the model sees."""

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from asyncrl.data import chats
from asyncrl.data.rows import as_messages
from asyncrl.envs.sources import open_sources
from asyncrl.envs.tools.tool import Tool
from asyncrl.images.chunks import images_in
from asyncrl.images.messages import MARK, as_texts
from asyncrl.images.reading import as_url, read_image
from asyncrl.rendering.conversation import Conversation
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.stages.reading import prompt_key
from asyncrl.types import ImageChunk, ModelInput
from benchmarks.harness.runs import Project
from tests.tiny_vision import noise_image

A = noise_image(1)
B = noise_image(2)
URL_A = as_url(read_image(A))
URL_B = as_url(read_image(B))
PIL_IMAGE = Image.new("RGB", (8, 8))
IMAGE = {"type": "image"}
TEXT = {"type": "text", "text": "Look."}


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


def user_text(files, tokens):
    """Returns the user's message in a prompt, with "[A]" or "[B]" in place of each image."""
    letters = {A: "[A]", B: "[B]"}
    pieces = []
    for chunk in ModelInput.from_ints(tokens).chunks:
        if isinstance(chunk, ImageChunk):
            pieces.append(letters[chunk.data])
        else:
            pieces.append(files.tokenizer.decode(chunk.tokens))
    return "".join(pieces).removeprefix("<|im_start|>user\n").removesuffix("<|im_end|>\n<|im_start|>assistant\n")


@pytest.fixture
def first_prompt(tmp_path, vision_files):
    """A function that saves one row beside the images A and B, and returns the text of its prompt."""

    async def read(row, *overrides, name="data/rows.jsonl", files=None):
        files = files or vision_files()
        project = Project(tmp_path, files.name)
        (tmp_path / "data/pictures").mkdir(parents=True)
        (tmp_path / "data/pictures/a.png").write_bytes(A)
        (tmp_path / "data/b.png").write_bytes(B)
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / name)
        else:
            project.write_rows([row], name)
        config = project.load(f"env.letters.data={tmp_path / name}", *overrides)
        sources = await open_sources(config, files)
        tokens = await sources.train["letters"].first_prompt(0, files)
        return user_text(files, tokens)

    return read


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Look.", "image": "pictures/a.png"}, "[A]Look."),
        ({"prompt": "", "Image": " b.png"}, "[B]"),
        ({"prompt": "Look.", "image": None, "images": []}, "Look."),
        ({"prompt": "Look.", "images": ["b.png", URL_A]}, "[B][A]Look."),
        ({"prompt": "Is <image> like <image>?", "images": ["pictures/a.png", "b.png"]}, "Is [A] like [B]?"),
        ({"prompt": "Look.", "image": "b.png", "images": ["b.png"]}, "[B]Look."),
        ({"prompt": "Look.", "image": "b.png", "images": ["sha256:" + 64 * "0"]}, "[B]Look."),
        ({"prompt": "Look.", "images": '["b.png"]'}, "[B]Look."),
        (
            {"prompt": user([IMAGE | {"index": 1}, IMAGE | {"index": 0}]), "images": ["pictures/a.png", "b.png"]},
            "[B][A]",
        ),
        ({"messages": user([TEXT, IMAGE], images=["b.png"])}, "Look.[B]"),
        ({"messages": user("Look.", image="b.png")}, "[B]Look."),
        ({"prompt": "A \ufffc stray mark.", "image": "b.png"}, "[B]A  stray mark."),
        ({"prompt": user([TEXT, IMAGE]), "images": ["b.png"]}, "Look.[B]"),
        ({"messages": user([TEXT, IMAGE | {"path": "b.png"}, TEXT])}, "Look.[B]Look."),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "b.png"}}, TEXT])}, "[B]Look."),
        ({"messages": user("Look.", images=["b.png"])}, "[B]Look."),
    ],
)
async def test_row_shows_its_images_where_it_says(first_prompt, row, expected):
    assert await first_prompt(row) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Look.", "image": A},
        {"prompt": "Look.", "image": {"bytes": A, "path": "elsewhere.png"}},
        {"prompt": "Look.", "image": {"bytes": b"", "path": "pictures/a.png"}},
        {"prompt": "Look.", "image": {"bytes": None, "path": "pictures/a.png"}},
        {"prompt": user([IMAGE, TEXT]), "images": [{"bytes": A, "path": None}]},
    ],
)
async def test_parquet_holds_images_as_bytes(first_prompt, row):
    assert await first_prompt(row, name="data/rows.parquet") == "[A]Look."


async def test_table_names_its_images_in_any_column(first_prompt):
    table = "question,Photo,image\nLook.,b.png,python:3.11"
    assert await first_prompt(table, 'env.letters.image_fields=["photo"]', name="data/rows.csv") == "[B]Look."


@pytest.mark.parametrize("fields", [{"image": "python:3.11"}, {"images": [URL_A]}])
async def test_images_can_be_left_unread(first_prompt, files, fields):
    assert await first_prompt({"prompt": "Look."} | fields, "env.letters.image_fields=[]", files=files) == "Look."


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "gone.png"}, r'"gone.png" is missing: there is no file .*data/gone.png.*image_fields'),
        ({"image": "rows.jsonl"}, '"rows.jsonl" is damaged'),
        ({"image": "data:image/png;base64," + URL_A[22:422]}, "an image is damaged"),
        ({"prompt": "<image> Look.", "image": None}, '"prompt" speaks of an image'),
        ({"image_path": "b.png"}, '"image_path" speaks of an image.*Set image_fields'),
        ({"image": {"src": "b.png"}}, 'named by "src"'),
        ({"images": ["sha256:" + 64 * "0"]}, "only an image's hash"),
        ({"image": 3}, "an image is 3"),
        ({"image": "b.png", "prompt": "<image><image>"}, "1 images, and its messages have places for 2"),
        ({"prompt": user([IMAGE, TEXT])}, "names no image"),
        ({"prompt": user([{"type": "audio"}])}, "neither text nor an image"),
    ],
)
async def test_bad_image_names_its_row_and_the_cause(first_prompt, row, cause):
    with pytest.raises(UserError, match=f"rows.jsonl line 1: .*{cause}"):
        await first_prompt({"prompt": "Look."} | row)


async def test_image_for_a_text_model_names_its_row(first_prompt, files):
    with pytest.raises(UserError, match=r"rows.jsonl line 1: it has an image, and .* reads only text"):
        await first_prompt({"prompt": "Look.", "image": "b.png"}, files=files)


@pytest.mark.parametrize("images", [1, 0.5, True, "a", {"path": "a.png"}])
@pytest.mark.parametrize("content", ["Look.", f"{MARK}Look.", [{"type": "text", "text": "Look."}]])
def test_message_whose_images_are_not_a_list_is_refused(content, images):
    with pytest.raises(ProblemError, match='"images" is not a list'):
        as_messages([{"role": "user", "content": content, "images": images}])


def test_image_tag_in_a_text_part_stays_text(vision_files):
    files = vision_files()
    messages = user([IMAGE | {"image": A}, {"type": "text", "text": "<image>"}])
    prompt = Renderer.of(files).build_generation_prompt(messages)
    assert user_text(files, prompt.to_ints()) == "[A]<image>"


def test_image_tag_in_a_system_prompt_does_not_take_an_images_place(vision_files):
    renderer = Renderer.of(vision_files())
    messages = [{"role": "system", "content": "<image>"}, *user([IMAGE | {"image": A}])]
    with pytest.raises(ProblemError, match="2 places for 1 images"):
        renderer.build_generation_prompt(messages)


def test_picture_that_is_drawn_on_later_stays_in_the_history_as_it_was_shown(vision_files):
    conversation = Conversation(Renderer.of(vision_files(), history="template"))
    canvas = Image.new("RGB", (8, 8))
    first = conversation.add_messages(user([canvas])).to_ints()
    conversation.add_reply([40], False)

    canvas.paste("red", (0, 0, 8, 8))
    second = conversation.add_messages(user([canvas])).to_ints()

    assert second[: len(first)] == first
    assert len(images_in(second)) == 2


async def test_image_may_stand_within_another_field(first_prompt):
    row = {"prompt": "Look.", "extra": {"Image": "b.png"}}
    assert await first_prompt(row, 'env.letters.image_fields=["extra.image"]') == "[B]Look."


async def test_text_model_may_be_asked_about_a_tag(first_prompt, files):
    assert await first_prompt({"prompt": "An <image> tag."}, files=files) == "An <image> tag."


@pytest.mark.parametrize(
    ("fields", "contents"),
    [
        ({"prompt": "And?", "history": [["<image>", "Yes."]]}, ["[image]", "Yes.", "And?"]),
        ({"instruction": "Say.", "input": "<image>"}, ["Say.\n\n[image]"]),
        ({"prompt": "Say.", "context": "See <image>."}, ["Say.\n\nSee [image]."]),
        ({"prompt": "Say.", "system": "Given an <image>:"}, ["Given an <image>:", "[image]Say."]),
    ],
)
def test_stage_puts_the_image_at_its_tag_in_any_field(fields, contents):
    messages = chats.prompt_in(fields | {"images": [URL_A]})
    assert [message["content"] for message in as_texts(messages)] == contents


def test_all_rows_on_one_picture_are_held_out_together_whatever_their_form():
    def key(prompt, url=URL_A):
        return prompt_key(chats.prompt_in({"prompt": prompt, "images": [url]}))

    late_image = [*user("Hi."), {"role": "assistant", "content": "Hi."}, *user("<image>")]
    assert key("<image>\nWhat?") == key(late_image)
    assert key(user([IMAGE, TEXT])) == key(late_image)
    assert key(late_image, URL_B) != key(late_image)


async def tool_result(value):
    """Returns the message that is made of a tool's return value."""

    def tool():
        return value

    content = await Tool(tool, {})({})
    return as_messages(user(content))[0]


@pytest.mark.parametrize(
    ("value", "image"),
    [(PIL_IMAGE, PIL_IMAGE), (A, A), ([TEXT, IMAGE | {"image": PIL_IMAGE}], PIL_IMAGE)],
    ids=["PIL", "bytes", "parts"],
)
async def test_tools_image_is_shown_in_any_form(value, image):
    message = await tool_result(value)
    assert message["images"] == [image]


async def test_tools_data_that_only_speaks_of_an_image_is_not_taken_for_one():
    assert "images" not in await tool_result({"type": "image", "path": "a search result"})


async def test_tools_image_within_other_data_is_refused():
    with pytest.raises(UserError, match="within other data"):
        await tool_result({"caption": "Look.", "image": PIL_IMAGE})
