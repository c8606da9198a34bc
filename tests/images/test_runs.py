"""Whole runs, stages and a loop of one's own, on a tiny vision-language model."""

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
from asyncrl.learner.validator import GroupValidator
from asyncrl.protocol.group import Group, Picture
from asyncrl.rollout.worker import run_worker
from asyncrl.store.ledger import Ledger
from asyncrl.types import Problem
from benchmarks.harness.groups import make_group, make_turn
from benchmarks.harness.runs import Project, loaded_as_its_card_says
from tests.envs.scripted import by_episode, env_keys, play
from tests.stage_project import StageProject
from tests.tiny_vision import noise_image, reference, reference_inputs, reference_logprobs, user_message

CHAT = """
from PIL import Image
from asyncrl import ChatEnv, ChatStep

class reward(ChatEnv):
    turns = 0

    async def respond(self, reply):
        self.turns += 1
        drawn = Image.new("RGB", (20, 30), (len(reply.text) % 2 * 255, 0, 0))
        more = [{"role": "user", "content": [{"type": "text", "text": "Now"}, {"type": "image", "image": drawn}]}]
        return ChatStep(sum(map(str.isalpha, reply.text)), more if self.turns == 1 else None)
"""
TOKENS = """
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


@pytest.mark.parametrize("code", [None, CHAT, TOKENS], ids=["function", "chat", "tokens"])
async def test_learner_trains_on_the_images_that_were_sampled_and_is_sent_none_that_it_has(project, code, monkeypatch):
    sent, receive = [], ResultReceiver.submit_result
    monkeypatch.setattr(
        ResultReceiver, "submit_result", lambda *each: sent.extend(each[2].outcome.images) or receive(*each)
    )
    if code:
        project.write_code(code)

    lines = await project.train(project.with_eval, "max_lag=0", "learner.probe_every=1")

    assert [line["trained"] for line in lines[1:]] == [2, 2, 2]
    assert all(line["logprob_gap"] < 1e-4 for line in lines[1:])
    assert lines[-1]["eval_problems"] == 1
    assert len(stored := stored_images(project.run)) == (4 if code == CHAT else 2)
    assert {noise_image(0), noise_image(1)} <= set(stored)
    assert {each.data for each in sent} == {None, *stored} - {noise_image(0), noise_image(1)}
    assert {row["problem"]["image"] for row in project.rollouts()} == {"0.png", "1.png"}
    assert "base64" not in json.dumps(project.rollouts())


async def test_steps_are_redone_and_replayed_from_the_ledger_without_the_files(project, stage_project):
    await project.train("learner.checkpoint_every=100")
    weights = project.weights()
    for file in (project.run / "checkpoints").iterdir():
        file.unlink()
    project.write_rows([{"prompt": "No image."}] * 8)

    async with project.learner() as learner:
        await learner.finished

    assert project.weights() == weights
    assert (await stage_project.run("offline", f"data={project.run}"))[0]["grad_norm"] > 0


async def test_bad_images_fail_their_own_rows(project):
    (project.folder / "cut.png").write_bytes(noise_image(0)[:300])
    project.write_rows([{"prompt": "Say.", "image": name} for name in ("0.png", "gone.png", "cut.png", "1.png")])
    await project.train("epochs=1")
    reasons = {row["problem"] and row["problem"]["image"]: row["reason"] for row in project.rollouts()}
    assert reasons["0.png"] is reasons["1.png"] is None
    assert "damaged" in reasons["cut.png"]
    assert '"gone.png" is missing' in reasons[None]


async def test_tool_may_return_an_image(project):
    code = "from PIL import Image\ndef zoom(x: int): return ['Closer:', Image.new('RGB', (x, x))]\n"
    project.write_code(code + "def reward(completion): return 0")
    call = '<tool_call>{"name": "zoom", "arguments": {"x": 24}}</tool_call>'
    group = await play(
        project, by_episode([call, "a"], ["b"]), "group_size=2", *env_keys(f'tools=["{project.folder}/reward.py:zoom"]')
    )
    assert asyncrl.open_image(group.images[1].data).size == (24, 24)
    assert (group.turns[1].observed == -2).sum() == group.images[1].tokens


def showing(*images):
    episode = make_group().episodes[0].model_copy(update={"turns": [make_turn([5, *[-1] * images[0].tokens])]})
    return Group(episodes=[episode], temperature=1.0, images=list(images))


def test_image_is_kept_until_its_last_group_is_trimmed(tmp_path, vision_files):
    group = showing(Picture.of(vision_files().images.measured(noise_image(0))))
    with Ledger.open(tmp_path / "ledger.sqlite") as ledger:
        ledger.add_problems(problems := [Problem("env", 0, index, "{}") for index in range(2)])
        for problem in problems:
            ledger.add_group(problem.id, "worker", group, "no_signal")
        ledger.trim(2 * len(noise_image(0)), 0)
        assert [entry.group and entry.group.images for entry in ledger.entries()] == [None, group.images]
        ledger.trim(0, 0)
    assert stored_images(tmp_path) == []


def test_group_whose_image_could_not_be_trained_on_is_turned_away(tmp_path, vision_files, files):
    good = Picture.of(vision_files().images.measured(noise_image(0)))
    cut = Picture.of(asyncrl.ImageChunk(noise_image(0)[:300], "png", good.tokens))
    with Ledger.open(tmp_path / "ledger.sqlite") as ledger:
        ledger.add_version(0, "")
        vetting = GroupValidator(vision_files(), ledger)
        assert vetting.fault_in(showing(good), None) is None
        for change in ({"data": None}, {"data": noise_image(1)}, {"tokens": 3}, cut.model_dump()):
            assert "an image" in vetting.fault_in(showing(good.model_copy(update=change)), None)
        assert "reads only text" in GroupValidator(files, ledger).fault_in(showing(good), None)


async def test_sft_learns_what_only_the_image_tells_and_its_export_says_the_same(project, stage_project, vision_files):
    turns = [[{"from": "human", "value": "<image>\nName it."}, {"from": "gpt", "value": name}] for name in "xy"]
    stage_project.write([{"image": f"{n}.png", "conversations": each} for n, each in enumerate(turns)])
    await stage_project.run("sft", "steps=30", "optimizer.learning_rate=0.004", "image_args.max_pixels=256")
    run, options = (
        stage_project.folder / "sft",
        {"env": None, "count": 1, "temperature": 0, "max_tokens": 4, "base": False},
    )

    assert [await sample(run, "\nName it.", [stage_project.folder / f"{n}.png"], **options) for n in (0, 1)] == [
        ["x"],
        ["y"],
    ]

    export(run, merged := stage_project.folder / "merged", "latest", True, "float32")
    model, files = loaded_as_its_card_says(merged), type(vision_files())(str(merged))
    assert (
        files.images.measured(noise_image(1)).length < vision_files("qwen3_vl").images.measured(noise_image(1)).length
    )
    with torch.no_grad():
        inputs = reference_inputs(files, [user_message(noise_image(1), "\nName it.")])
        assert reference_logprobs(model, inputs, files.tokenizer.encode("y")) > -0.5
        export(run, stage_project.folder / "peft", "latest", False, "float32")
        model = loaded_as_its_card_says(stage_project.folder / "peft")
        assert reference_logprobs(model, inputs, files.tokenizer.encode("y")) > -0.5


async def test_rows_that_differ_only_in_their_images_are_held_out_apart(stage_project):
    for number in range(20):
        (stage_project.folder / f"{number}.png").write_bytes(noise_image(number))
    stage_project.write([{"prompt": "Which?", "image": f"{n}.png", "chosen": "a", "rejected": "b"} for n in range(20)])
    lines = await stage_project.run("dpo", "held_out=0.3", "steps=1")
    assert 0 < lines[0]["eval_problems"] < 20
    assert lines[1]["loss"] == pytest.approx(0.693147)


async def test_offline_groups_a_files_replies_by_their_image(stage_project):
    stage_project.write([{"prompt": "?", "image": f"{n % 2}.png", "completion": str(n), "reward": n} for n in range(4)])
    assert (await stage_project.run("offline"))[0]["rows"] == 2


def test_own_loop_samples_and_trains_with_images(tmp_path, vision_files):
    files = vision_files("qwen2_5_vl")
    renderer, chat = (
        asyncrl.get_renderer(tokenizer=asyncrl.get_tokenizer(files.name)),
        [user_message(noise_image(0), "Say.")],
    )
    prompt, reply = renderer.build_generation_prompt(chat), [40, 41]
    tokens = prompt.to_ints() + reply
    inputs = {"target_tokens": tokens[1:], "weights": [1.0] * (len(tokens) - 1)}
    expected = reference_logprobs(reference(files), reference_inputs(files, chat), reply).tolist()
    with asyncrl.ServiceClient(run_dir=tmp_path) as service:
        trainer = service.create_lora_training_client(files.name, rank=4)
        sampler = trainer.save_weights_and_get_sampling_client()
        read = sampler.compute_logprobs(asyncrl.ModelInput.from_ints(tokens)).result()
        datum = asyncrl.Datum(asyncrl.ModelInput.from_ints(tokens[:-1]), inputs)
        trained = trainer.forward_backward([datum], "cross_entropy").result()
    assert read[-2:] == pytest.approx(expected, abs=1e-4)
    assert [each is None for each in read[1:]] == [token < 0 for token in tokens[1:]]
    assert trained.metrics["loss:sum"] == pytest.approx(-sum(filter(None, read)), rel=1e-4)


@pytest.mark.system
async def test_report_shows_each_image_in_its_place(project):
    project.write_code(CHAT)
    await project.train("steps=1")
    write_report(project.run, None, None, None)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        await (page := await browser.new_page()).goto((project.run / "report.html").as_uri())
        sizes = "images => images.map(each => [each.naturalWidth, each.naturalHeight])"
        assert await page.eval_on_selector_all(".group > pre img", sizes) == [[24, 16]] * 2
        assert await page.eval_on_selector_all(".episode img", sizes) == [[20, 30]] * 8


@pytest.mark.system
async def test_leases_with_large_images_cross_a_slow_link_about_once(project, monkeypatch):
    (project.folder / "0.png").write_bytes(noise_image(0, (900, 900)))
    project.write_rows([{"prompt": "Say.", "image": "0.png"}] * 8)
    sent, send = [], Leaser._send_lease
    monkeypatch.setattr(Leaser, "_send_lease", lambda *each: sent.append(each[2].problem.id) or send(*each))

    async def copy(reader, writer, seconds_a_byte):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await asyncio.sleep(len(data) * seconds_a_byte)

    async def relay(reader, writer):
        learners = await asyncio.open_connection("127.0.0.1", learner.address.result().rpartition(":")[2])
        await asyncio.gather(copy(reader, learners[1], 0), copy(learners[0], writer, 3e-7))

    async with (
        project.learner("steps=1", "groups_per_step=8") as learner,
        await asyncio.start_server(relay, "127.0.0.1") as link,
    ):
        await run_worker(f"tcp://127.0.0.1:{link.sockets[0].getsockname()[1]}", learner.key, [], learner.stop)
    assert (project.metrics()[0]["lost"], len(set(sent))) == (0, 8)
    assert len(sent) <= 13  # the few that the kernel had taken, and the worker not yet read


async def test_image_args_that_break_the_tower_are_named_and_can_be_mended_until_a_group_is_stored(project):
    with pytest.raises(asyncrl.UserError, match="Check image_args"):
        await project.train("image_args.patch_size=3", "learner.max_failures=2")
    assert len(await project.train("steps=1")) == 1
    with pytest.raises(asyncrl.UserError, match="began with image_args"):
        await project.train("image_args.max_pixels=256")
