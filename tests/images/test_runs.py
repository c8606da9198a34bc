"""Runs RL, the stages and a user's own loop on a tiny vision-language model."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing, suppress

import pytest
import torch
from playwright.async_api import async_playwright

import asyncrl
from asyncrl.cli.export.command import export
from asyncrl.cli.report.page import write_report
from asyncrl.cli.sample import sample
from asyncrl.learner.leaser import Leaser
from asyncrl.learner.receiver import ResultReceiver
from asyncrl.learner.validator import GroupValidator, InvalidGroup
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.group import Group, Picture
from asyncrl.rollout.worker import run_worker
from asyncrl.store.ledger import Ledger
from asyncrl.store.ledger_thread import LedgerThread
from asyncrl.types import Problem
from benchmarks.harness.groups import make_group, make_turn
from benchmarks.harness.runs import Project, loaded_as_its_card_says
from tests.envs.scripted import by_episode, env_keys, play, tool_call
from tests.stage_project import StageProject
from tests.tiny_vision import noise_image, reference, reference_inputs, reference_logprobs, user_message

CHAT_ENV = """
from PIL import Image
from asyncrl import ChatEnv, ChatStep

class reward(ChatEnv):
    turns = 0

    async def respond(self, reply):
        self.turns += 1
        drawn = Image.new("RGB", (20, 30), "red" if len(reply.text) % 2 else "black")
        more = [{"role": "user", "content": [{"type": "text", "text": "Now"}, {"type": "image", "image": drawn}]}]
        return ChatStep(sum(map(str.isalpha, reply.text)), more if self.turns == 1 else None)
"""
TOKEN_ENV = """
import base64
from asyncrl import EncodedTextChunk, Env, ImageChunk, ModelInput, StepResult

class reward(Env):
    def __init__(self, problem):
        self.image = ImageChunk(base64.b64decode(problem["images"][0].partition(",")[2]), "png")

    async def initial_observation(self):
        return ModelInput([EncodedTextChunk([5]), self.image, EncodedTextChunk([6])]), []

    async def step(self, action, *, extra):
        return StepResult(action[0] % 7, True)
"""
ZOOM_TOOL = """
from PIL import Image

def zoom(x: int):
    return ["Closer:", Image.new("RGB", (x, x))]

def reward(completion):
    return 0
"""


@pytest.fixture
def project(tmp_path, vision_files):
    project = Project(tmp_path, vision_files("qwen3_vl").name)
    for number in range(3):
        (tmp_path / f"{number}.png").write_bytes(noise_image(number))
    project.write_rows([{"prompt": "Say.", "image": f"{n % 2}.png"} for n in range(8)])
    project.write_rows([{"prompt": "Say.", "image": "2.png"}], "test.jsonl")
    return project


@pytest.fixture
def stage_project(tmp_path, project):
    return StageProject(tmp_path, project.load().model)


def stored_images(run):
    with closing(sqlite3.connect(run / "ledger.sqlite")) as database:
        return [data for (data,) in database.execute("SELECT data FROM images")]


def record_calls(monkeypatch, owner, method_name):
    """Returns a list that gets the arguments, without `self`, of each call of a method. The method still runs."""
    calls = []
    method = getattr(owner, method_name)

    def record_and_call(self, *arguments):
        calls.append(arguments)
        return method(self, *arguments)

    monkeypatch.setattr(owner, method_name, record_and_call)
    return calls


@pytest.mark.parametrize(
    ("code", "image_count"), [(None, 2), (CHAT_ENV, 4), (TOKEN_ENV, 2)], ids=["function", "chat", "tokens"]
)
async def test_learner_trains_on_the_sampled_images_and_is_sent_none_that_it_has(
    project, code, image_count, monkeypatch
):
    submissions = record_calls(monkeypatch, ResultReceiver, "submit_result")
    if code:
        project.write_code(code)

    lines = await project.train(project.with_eval, "max_lag=0", "learner.probe_every=1")

    assert [line["trained"] for line in lines[1:]] == [2, 2, 2]
    assert all(line["logprob_gap"] < 1e-4 for line in lines[1:])
    assert lines[-1]["eval_problems"] == 1

    from_rows = {noise_image(0), noise_image(1)}
    stored = stored_images(project.run)
    assert len(stored) == image_count
    assert from_rows <= set(stored)
    sent = {image.data for _, result, *_ in submissions for image in result.outcome.images}
    drawn_by_the_env = set(stored) - from_rows
    assert sent == {None, *drawn_by_the_env}  # An image that the learner has is sent without its data.

    rollouts = project.rollouts()
    assert {rollout["problem"]["image"] for rollout in rollouts} == {"0.png", "1.png"}
    assert "base64" not in json.dumps(rollouts)


async def test_steps_are_replayed_with_the_ledgers_images(project):
    await project.train("learner.checkpoint_every=100")
    weights = project.weights()
    for file in (project.run / "checkpoints").iterdir():
        file.unlink()
    project.write_rows([{"prompt": "No image."}] * 8)

    async with project.learner() as learner:
        await learner.finished

    assert project.weights() == weights


async def test_offline_trains_with_the_ledgers_images(project, stage_project):
    await project.train()
    project.write_rows([{"prompt": "No image."}] * 8)
    lines = await stage_project.run("offline", f"data={project.run}")
    assert lines[0]["grad_norm"] > 0


async def test_bad_images_fail_their_own_rows(project):
    (project.folder / "cut.png").write_bytes(noise_image(0)[:300])
    project.write_rows([{"prompt": "Say.", "image": name} for name in ("0.png", "gone.png", "cut.png", "1.png")])

    await project.train("epochs=1")

    reasons = {}
    for rollout in project.rollouts():
        row = rollout["problem"] or {}  # A row whose image is missing cannot be read, and is not stored.
        reasons[row.get("image")] = rollout["reason"]
    assert reasons["0.png"] is None
    assert reasons["1.png"] is None
    assert "damaged" in reasons["cut.png"]
    assert '"gone.png" is missing' in reasons[None]


async def test_tool_may_return_an_image(project):
    project.write_code(ZOOM_TOOL)
    replies = by_episode([tool_call("zoom", x=24), "a"], ["b"])

    group = await play(project, replies, "group_size=2", *env_keys(f'tools=["{project.folder}/reward.py:zoom"]'))

    _, zoomed = group.images
    assert asyncrl.open_image(zoomed.data).size == (24, 24)
    assert (group.turns[1].observed == -2).sum() == zoomed.tokens  # The tokens of the second image are stored as -2.


@pytest.fixture
def picture(vision_files):
    return Picture.of(vision_files().images.measured(noise_image(0)))


def group_showing(picture):
    turn = make_turn([5, *[-1] * picture.tokens])
    episode = make_group().episodes[0].model_copy(update={"turns": [turn]})
    return Group(episodes=[episode], temperature=1.0, images=[picture])


def test_image_is_kept_until_its_last_group_is_trimmed(tmp_path, picture):
    problems = [Problem("env", 0, index, "{}") for index in range(2)]
    with Ledger.open(tmp_path / "ledger.sqlite") as ledger:
        ledger.add_problems(problems)
        for problem in problems:
            ledger.add_group(problem.id, "worker", group_showing(picture), "no_signal")

        ledger.trim(2 * len(picture.data), 0)
        trimmed, kept = ledger.entries()
        assert trimmed.group is None
        assert kept.group.images == [picture]

        ledger.trim(0, 0)
    assert stored_images(tmp_path) == []


@pytest.fixture
async def ledger(tmp_path):
    async with LedgerThread.open(tmp_path / "ledger.sqlite") as ledger:
        await ledger.call(Ledger.add_version, 0, "")
        yield ledger


async def test_group_whose_image_could_not_be_trained_on_is_rejected(ledger, vision_files, picture):
    validator = GroupValidator(vision_files(), ledger)
    valid = await validator.validate(group_showing(picture), "{}", None)
    assert valid.group.images == [picture]

    damaged = asyncrl.ImageChunk(picture.data[:300], "png", picture.tokens)
    bad_pictures = [
        picture.model_copy(update={"data": None}),
        picture.model_copy(update={"data": noise_image(1)}),
        picture.model_copy(update={"tokens": 3}),
        Picture.of(damaged),
    ]
    for bad_picture in bad_pictures:
        with pytest.raises(InvalidGroup, match="an image"):
            await validator.validate(group_showing(bad_picture), "{}", None)


async def test_group_with_an_image_is_rejected_for_a_text_model(ledger, files, picture):
    with pytest.raises(InvalidGroup, match="only text"):
        await GroupValidator(files, ledger).validate(group_showing(picture), "{}", None)


@pytest.fixture(scope="module")
def sft_run(tmp_path_factory, vision_files):
    """The folder of a run that has learnt to call image 0 "x" and image 1 "y". The images are beside it."""
    project = StageProject(tmp_path_factory.mktemp("naming"), vision_files("qwen3_vl").name)
    rows = []
    for number, name in enumerate("xy"):
        (project.folder / f"{number}.png").write_bytes(noise_image(number))
        turns = [{"from": "human", "value": "<image>\nName it."}, {"from": "gpt", "value": name}]
        rows.append({"image": f"{number}.png", "conversations": turns})
    project.write(rows)
    asyncio.run(project.run("sft", "steps=30", "optimizer.learning_rate=0.004", "image_args.max_pixels=256"))
    return project.folder / "sft"


@pytest.mark.parametrize(("image", "name"), [("0.png", "x"), ("1.png", "y")])
async def test_sft_learns_what_only_the_image_tells(sft_run, image, name):
    images = [sft_run.parent / image]
    replies = await sample(sft_run, "\nName it.", images, env=None, count=1, temperature=0, max_tokens=4, base=False)
    assert replies == [name]


def test_exports_keep_the_runs_image_args_and_what_it_learnt(sft_run, tmp_path, vision_files):
    export(sft_run, tmp_path / "merged", "latest", True, "float32")
    export(sft_run, tmp_path / "peft", "latest", False, "float32")

    files = ModelFiles(str(tmp_path / "merged"))
    image = noise_image(1)
    assert files.images.measured(image).length < vision_files("qwen3_vl").images.measured(image).length
    inputs = reference_inputs(files, [user_message(image, "\nName it.")])
    for folder in ("merged", "peft"):
        model = loaded_as_its_card_says(tmp_path / folder)
        with torch.no_grad():
            assert reference_logprobs(model, inputs, files.tokenizer.encode("y")) > -0.5


async def test_rows_that_differ_only_in_their_images_are_held_out_apart(stage_project):
    for number in range(20):
        (stage_project.folder / f"{number}.png").write_bytes(noise_image(number))
    stage_project.write([{"prompt": "Which?", "image": f"{n}.png", "chosen": "a", "rejected": "b"} for n in range(20)])
    lines = await stage_project.run("dpo", "held_out=0.3", "steps=1")
    assert 0 < lines[0]["eval_problems"] < 20
    assert lines[1]["loss"] == pytest.approx(0.693147)  # DPO's loss starts at ln 2.


async def test_offline_groups_a_files_replies_by_their_image(stage_project):
    stage_project.write([{"prompt": "?", "image": f"{n % 2}.png", "completion": str(n), "reward": n} for n in range(4)])
    lines = await stage_project.run("offline")
    assert lines[0]["rows"] == 2


def test_own_loop_computes_logprobs_and_trains_with_images(tmp_path, vision_files):
    files = vision_files("qwen2_5_vl")
    renderer = asyncrl.get_renderer(tokenizer=asyncrl.get_tokenizer(files.name))
    chat = [user_message(noise_image(0), "Say.")]
    reply = [40, 41]
    tokens = renderer.build_generation_prompt(chat).to_ints() + reply
    targets = tokens[1:]
    loss_inputs = {"target_tokens": targets, "weights": [1.0] * len(targets)}
    datum = asyncrl.Datum(asyncrl.ModelInput.from_ints(tokens[:-1]), loss_inputs)

    with asyncrl.ServiceClient(run_dir=tmp_path) as service:
        trainer = service.create_lora_training_client(files.name, rank=4)
        sampler = trainer.save_weights_and_get_sampling_client()
        logprobs = sampler.compute_logprobs(asyncrl.ModelInput.from_ints(tokens)).result()
        trained = trainer.forward_backward([datum], "cross_entropy").result()

    expected = reference_logprobs(reference(files), reference_inputs(files, chat), reply)
    assert logprobs[-len(reply) :] == pytest.approx(expected.tolist(), abs=1e-4)
    is_image_token = [token < 0 for token in targets]
    assert [logprob is None for logprob in logprobs[1:]] == is_image_token
    text_logprobs = [logprob for logprob in logprobs if logprob is not None]
    assert trained.metrics["loss:sum"] == pytest.approx(-sum(text_logprobs), rel=1e-4)


@pytest.mark.system
async def test_report_shows_each_image_in_its_place(project):
    project.write_code(CHAT_ENV)
    await project.train("steps=1")
    write_report(project.run)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page()
        await page.goto((project.run / "report.html").as_uri())
        sizes = "images => images.map(image => [image.naturalWidth, image.naturalHeight])"
        assert await page.eval_on_selector_all(".group > pre img", sizes) == [[24, 16]] * 2
        assert await page.eval_on_selector_all(".episode img", sizes) == [[20, 30]] * 8


async def start_slow_relay(learner_address):
    """Returns a server that forwards to the learner, and passes on the learner's answers at about 3 MB/s."""
    learner_port = learner_address.rpartition(":")[2]

    async def copy(reader, writer, seconds_a_byte):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await asyncio.sleep(len(data) * seconds_a_byte)

    async def relay(from_worker, to_worker):
        from_learner, to_learner = await asyncio.open_connection("127.0.0.1", learner_port)
        await asyncio.gather(copy(from_worker, to_learner, 0), copy(from_learner, to_worker, 3e-7))

    return await asyncio.start_server(relay, "127.0.0.1")


@pytest.mark.system
async def test_leases_with_large_images_cross_a_slow_link_about_once(project, monkeypatch):
    (project.folder / "0.png").write_bytes(noise_image(0, (900, 900)))
    project.write_rows([{"prompt": "Say.", "image": "0.png"}] * 8)
    sends = record_calls(monkeypatch, Leaser, "_send_lease")

    async with (
        project.learner("steps=1", "groups_per_step=8") as learner,
        await start_slow_relay(learner.address.result()) as relay,
    ):
        _, relay_port = relay.sockets[0].getsockname()
        await run_worker(f"tcp://127.0.0.1:{relay_port}", learner.key, [], learner.stop)

    sent_problems = [lease.problem.id for _, lease, *_ in sends]
    assert project.metrics()[0]["lost"] == 0
    assert len(set(sent_problems)) == 8
    assert len(sent_problems) <= 13  # A few are sent again that the kernel had taken and the worker had not yet read.


async def test_image_args_that_break_the_encoder_are_named_and_can_be_mended(project):
    with pytest.raises(asyncrl.UserError, match="Check image_args"):
        await project.train("image_args.patch_size=3", "learner.max_failures=2")
    assert len(await project.train("steps=1")) == 1


async def test_image_args_cannot_change_once_a_group_is_stored(project):
    await project.train("steps=1")
    with pytest.raises(asyncrl.UserError, match="began with image_args"):
        await project.train("image_args.max_pixels=256")
