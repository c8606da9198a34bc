"""From a data file to the prompt that the model sees."""

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from asyncrl.data import chats
from asyncrl.data.rows import as_messages
from asyncrl.envs.sources import open_sources
from asyncrl.envs.tools.tool import Tool
from asyncrl.images.chunks import images_in
from asyncrl.images.messages import as_texts
from asyncrl.images.reading import as_url, read_image
from asyncrl.rendering.conversation import Conversation
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.stages.reading import prompt_key
from asyncrl.types import ImageChunk, ModelInput
from benchmarks.harness.runs import Project
from tests.tiny_vision import noise_image

A, B = noise_image(1), noise_image(2)
HOLE, TEXT = {"type": "image"}, {"type": "text", "text": "Look."}


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


def told(files, tokens):
    """The user's message, with a letter for each image."""
    pieces = [
        {A: "[A]", B: "[B]"}[chunk.data] if isinstance(chunk, ImageChunk) else files.tokenizer.decode(chunk.tokens)
        for chunk in ModelInput.from_ints(tokens).chunks
    ]
    return "".join(pieces).removeprefix("<|im_start|>user\n").removesuffix("<|im_end|>\n<|im_start|>assistant\n")


@pytest.fixture
def first_prompt(tmp_path, vision_files):
    async def read(row, *overrides, name="data/rows.jsonl", files=None):
        project = Project(tmp_path, (files := files or vision_files()).name)
        (tmp_path / "data/pictures").mkdir(parents=True)
        (tmp_path / "data/pictures/a.png").write_bytes(A)
        (tmp_path / "data/b.png").write_bytes(B)
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / name)
        else:
            project.write_rows([row], name)
        sources = await open_sources(project.load(f"env.letters.data={tmp_path / name}", *overrides), files)
        return told(files, await sources.train["letters"].first_prompt(0, files))

    return read


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Look.", "image": "pictures/a.png"}, "[A]Look."),
        ({"prompt": "", "Image": " b.png"}, "[B]"),
        ({"prompt": "Look.", "image": None, "images": []}, "Look."),
        ({"prompt": "Look.", "images": ["b.png", as_url(read_image(A))]}, "[B][A]Look."),
        ({"prompt": "Is <image> like <image>?", "images": ["pictures/a.png", "b.png"]}, "Is [A] like [B]?"),
        ({"prompt": "Look.", "image": "b.png", "images": ["b.png"]}, "[B]Look."),
        ({"prompt": "Look.", "image": "b.png", "images": ["sha256:" + 64 * "0"]}, "[B]Look."),
        ({"prompt": "Look.", "images": '["b.png"]'}, "[B]Look."),
        ({"prompt": user([HOLE | {"index": 1}, HOLE | {"index": 0}]), "images": ["pictures/a.png", "b.png"]}, "[B][A]"),
        ({"messages": user([TEXT, HOLE], images=["b.png"])}, "Look.[B]"),
        ({"messages": user("Look.", image="b.png")}, "[B]Look."),
        ({"prompt": "A \ufffc stray mark.", "image": "b.png"}, "[B]A  stray mark."),
        ({"prompt": user([TEXT, HOLE]), "images": ["b.png"]}, "Look.[B]"),
        ({"messages": user([TEXT, HOLE | {"path": "b.png"}, TEXT])}, "Look.[B]Look."),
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
        {"prompt": user([HOLE, TEXT]), "images": [{"bytes": A, "path": None}]},
    ],
)
async def test_parquet_holds_images_as_bytes(first_prompt, row):
    assert await first_prompt(row, name="data/rows.parquet") == "[A]Look."


async def test_table_names_its_images_in_any_column(first_prompt):
    table = "question,Photo,image\nLook.,b.png,python:3.11"
    assert await first_prompt(table, 'env.letters.image_fields=["photo"]', name="data/rows.csv") == "[B]Look."


@pytest.mark.parametrize("fields", [{"image": "python:3.11"}, {"images": [as_url(read_image(A))]}])
async def test_images_can_be_left_unread(first_prompt, files, fields):
    assert await first_prompt({"prompt": "Look."} | fields, "env.letters.image_fields=[]", files=files) == "Look."


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "gone.png"}, r'"gone.png" is missing: there is no file .*data/gone.png.*image_fields'),
        ({"image": "rows.jsonl"}, '"rows.jsonl" is damaged'),
        ({"image": "data:image/png;base64," + as_url(read_image(A))[22:422]}, "an image is damaged"),
        ({"prompt": "<image> Look.", "image": None}, '"prompt" speaks of an image'),
        ({"image_path": "b.png"}, '"image_path" speaks of an image.*Set image_fields'),
        ({"image": {"src": "b.png"}}, 'named by "src"'),
        ({"images": ["sha256:" + 64 * "0"]}, "only an image's hash"),
        ({"image": 3}, "an image is 3"),
        ({"image": "b.png", "prompt": "<image><image>"}, "1 images, and its messages have places for 2"),
        ({"prompt": user([HOLE, TEXT])}, "names no image"),
        ({"prompt": user([{"type": "audio"}])}, "neither text nor an image"),
    ],
)
async def test_bad_image_names_its_row_and_the_cause(first_prompt, row, cause):
    with pytest.raises(UserError, match=f"rows.jsonl line 1: .*{cause}"):
        await first_prompt({"prompt": "Look."} | row)


async def test_image_for_a_text_model_names_its_row(first_prompt, files):
    with pytest.raises(UserError, match=r"rows.jsonl line 1: it has an image, and .* reads only text"):
        await first_prompt({"prompt": "Look.", "image": "b.png"}, files=files)


def test_text_cannot_pose_as_an_images_place(vision_files):
    renderer = Renderer.of(files := vision_files())
    prompt = renderer.build_generation_prompt(user([HOLE | {"image": A}, {"type": "text", "text": "<image>"}]))
    assert told(files, prompt.to_ints()) == "[A]<image>"
    with pytest.raises(ProblemError, match="2 places for 1 images"):
        renderer.build_generation_prompt([{"role": "system", "content": "<image>"}, *user([HOLE | {"image": A}])])


def test_picture_that_is_drawn_on_later_stays_in_the_history_as_it_was_shown(vision_files):
    conversation, canvas = Conversation(Renderer.of(vision_files(), history="template")), Image.new("RGB", (8, 8))
    first = conversation.add_messages(user([canvas])).to_ints()
    conversation.add_reply([40], False)
    canvas.paste("red", (0, 0, 8, 8))
    second = conversation.add_messages(user([canvas])).to_ints()
    assert (second[: len(first)], len(images_in(second))) == (first, 2)


async def test_image_may_stand_within_another_field(first_prompt):
    row = {"prompt": "Look.", "extra": {"Image": "b.png"}}
    assert await first_prompt(row, 'env.letters.image_fields=["extra.image"]') == "[B]Look."


async def test_text_model_may_be_asked_about_a_tag(first_prompt, files):
    assert await first_prompt({"prompt": "An <image> tag."}, files=files) == "An <image> tag."


URL = as_url(read_image(A))


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"prompt": "And?", "history": [["<image>", "Yes."]]}, ["[image]", "Yes.", "And?"]),
        ({"instruction": "Say.", "input": "<image>"}, ["Say.\n\n[image]"]),
        ({"prompt": "Say.", "context": "See <image>."}, ["Say.\n\nSee [image]."]),
        ({"prompt": "Say.", "system": "Given an <image>:"}, ["Given an <image>:", "[image]Say."]),
    ],
)
def test_stage_puts_the_image_at_its_tag_in_any_field(fields, said):
    assert [each["content"] for each in as_texts(chats.prompt_in(fields | {"images": [URL]}))] == said


def test_all_rows_on_one_picture_are_held_out_together_whatever_their_form():
    def key(prompt, url=URL):
        return prompt_key(chats.prompt_in({"prompt": prompt, "images": [url]}))

    late = [*user("Hi."), {"role": "assistant", "content": "Hi."}, *user("<image>")]
    assert key("<image>\nWhat?") == key(user([HOLE, TEXT])) == key(late) != key(late, as_url(read_image(B)))


async def test_tools_image_is_shown_in_any_form_or_refused():
    image = Image.new("RGB", (8, 8))

    async def result(value):
        def tool():
            return value

        return as_messages(user(await Tool(tool, {})({})))[0]

    for value, source in ((image, image), (A, A), ([TEXT, HOLE | {"image": image}], image)):
        assert (await result(value))["images"] == [source]
    assert "images" not in await result({"type": "image", "path": "a search result"})
    with pytest.raises(UserError, match="an image within other data"):
        await result({"caption": "Look.", "image": image})
