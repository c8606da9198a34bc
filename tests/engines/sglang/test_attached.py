"""Tests workers on a real server that someone else runs."""

import asyncio
from contextlib import ExitStack
from statistics import fmean

import pytest

from asyncrl import AdamParams, Datum, ServiceClient
from asyncrl.config.schema import Lora
from asyncrl.envs.judges import prompts
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.store.ledger import Ledger
from asyncrl.types import ModelInput, SamplingParams
from benchmarks.harness.runs import NEVER_TIES, only_the_cause, until
from benchmarks.harness.scraping import free_port
from benchmarks.harness.tiny import make_trainer, reference_logprobs, reference_model, save_model
from tests.engines.contract import PROMPT, TOKENS, EngineContract, gap, greedy
from tests.engines.sglang.servers import ADMIN_KEY, API_KEY, running_engine, running_server, start_and_stop_engine
from tests.envs.scripted import by_episode, env_keys, play

pytestmark = pytest.mark.sglang

LORA_FLAGS = "--dtype float32 --enable-lora --max-lora-rank 8 --lora-target-modules all"


@pytest.fixture(scope="module")
def server(files, tmp_path_factory):
    flags = f"{LORA_FLAGS} --max-device-loras 6 --api-key {API_KEY} --admin-api-key {ADMIN_KEY}"
    with running_server(files.name, tmp_path_factory.mktemp("server"), flags) as api:
        yield api


@pytest.fixture
def url(server, monkeypatch):
    """The override that attaches a worker to the shared server, whose keys are then in the environment."""
    monkeypatch.setenv("SGLANG_API_KEY", API_KEY)
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)
    return f"rollout.url={server.url}"


class TestContract(EngineContract):
    @pytest.fixture(params=[0, 3], ids=["whole", "in segments"])
    async def engine(self, project, files, url, request):
        async with running_engine(project, files, url, f"rollout.sglang.segment_tokens={request.param}") as engine:
            yield engine


@pytest.mark.parametrize("targets", ["q_proj v_proj", "o_proj", "gate_proj", "gate_proj up_proj down_proj"])
async def test_each_lora_setting_that_is_accepted_samples_what_peft_computes(project, files, url, targets):
    lora = Lora(rank=7, alpha=2.5, targets=targets.split())
    adapter = make_trainer(files, lora=lora, spread=0.5).snapshot()
    settings = ["lora.rank=7", "lora.alpha=2.5", f"lora.targets={lora.targets}"]
    async with running_engine(project, files, url, *settings) as engine:
        await engine.load(1, adapter)
        reply = await engine.sample(PROMPT, SamplingParams(12, 0.7))
    assert gap(reference_model(files, adapter, lora), TOKENS, reply, 0.7) < 1e-4
    assert gap(reference_model(files), TOKENS, reply, 0.7) > 1e-2


async def test_reply_that_spans_an_update_has_both_versions_with_the_right_logprobs(project, files, url, generations):
    adapters = {version: make_trainer(files, seed=version).snapshot() for version in (1, 2)}
    async with running_engine(project, files, url, "rollout.sglang.segment_tokens=2") as engine:
        await engine.load(1, adapters[1])
        generations.clear()
        sampling = asyncio.ensure_future(engine.sample(PROMPT, SamplingParams(200, 0)))
        await until(lambda: generations)
        await engine.load(2, adapters[2])
        await engine.unload(1)
        reply = await sampling

    assert set(reply.versions) == {1, 2}
    assert reply.versions == sorted(reply.versions)
    logprobs = {}
    for version, adapter in adapters.items():
        logprobs[version] = reference_logprobs(reference_model(files, adapter), TOKENS, reply.tokens).tolist()
    expected = [logprobs[version][position] for position, version in enumerate(reply.versions)]
    assert reply.logprobs == pytest.approx(expected, abs=1e-4)


async def test_groups_prompt_is_computed_once(project, files, url, generations):
    prompt = ModelInput.from_ints(range(2, 202))
    async with running_engine(project, files, url) as engine:
        await engine.load(1, make_trainer(files).snapshot())
        generations.clear()
        await asyncio.gather(*(engine.sample(prompt, SamplingParams(4)) for _ in range(8)))
    computed = sum(meta_info["prompt_tokens"] - meta_info["cached_tokens"] for meta_info in generations)
    assert 200 <= computed <= 208


async def test_cancelled_request_stops_decoding_and_frees_its_adapter(project, files, url, server, generations):
    async with running_engine(project, files, url) as engine:
        await engine.load(1, make_trainer(files).snapshot())
        whole = await engine.sample(PROMPT, greedy(200))
        generations.clear()
        cancelled = asyncio.ensure_future(engine.sample(PROMPT, greedy(200)))
        await engine.sample(ModelInput.from_ints([5, 6]), greedy(3))  # The two decode side by side.
        cancelled.cancel()
        await engine.unload(1)
        await until(lambda: server.adapters() == [])
        assert engine.retries == 0

    aborted = generations[-1]
    assert aborted["finish_reason"]["type"] == "abort"
    assert len(whole.tokens) == 200
    assert 0 < aborted["completion_tokens"] < 100


async def test_requests_cancelled_at_any_moment_leave_nothing_on_the_server(project, files, url, server):
    async with running_engine(project, files, url) as engine:
        await engine.load(1, make_trainer(files).snapshot())
        for milliseconds in (0, 1, 3, 10, 30):
            requests = [asyncio.ensure_future(engine.sample(PROMPT, greedy(200))) for _ in range(80)]
            await asyncio.sleep(milliseconds / 1000)
            for request in requests:
                request.cancel()
        await engine.unload(1)
        await until(lambda: server.adapters() == [])
        assert len((await engine.sample(PROMPT, greedy(2))).tokens) == 2
        assert engine.retries == 0


async def test_adapter_that_the_server_evicted_is_loaded_again(project, files, url, server):
    adapter = make_trainer(files).snapshot()
    async with running_engine(project, files, url) as engine:
        await engine.load(1, adapter)
        server.call("/unload_lora_adapter", {"lora_name": server.adapters()[0]}, ADMIN_KEY)
        replies = await asyncio.gather(*(engine.sample(PROMPT, SamplingParams(length)) for length in range(4, 8)))
    model = reference_model(files, adapter)
    assert max(gap(model, TOKENS, reply) for reply in replies) < 1e-4


async def test_more_pinned_versions_than_slots_take_turns(project, files, url, server):
    adapters = {version: make_trainer(files, seed=version).snapshot() for version in range(1, 7)}
    async with running_engine(project, files, url, "max_lag=0") as engine:
        for version, adapter in adapters.items():
            await engine.load(version, adapter)
        replies = await asyncio.gather(*(engine.sample(PROMPT, SamplingParams(6), version) for version in adapters))
        assert len(server.adapters()) == 3
    for adapter, reply in zip(adapters.values(), replies, strict=True):
        assert gap(reference_model(files, adapter), TOKENS, reply) < 1e-4


async def test_two_workers_on_one_server_and_an_embedded_one_train_together(project, url, server):
    settings = ["steps=40", "group_size=8", "learner.probe_every=2", "sampling.temperature=0.7"]
    async with project.learner(*settings) as learner:
        workers = [learner.add_worker(url), learner.add_worker(url), learner.add_worker()]
        await asyncio.gather(learner.finished, *workers)

    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        assert len({entry.worker for entry in ledger.entries() if entry.fate == "trained"}) == 3
    lines = project.metrics()
    assert 0 < max(line["logprob_gap"] or 0 for line in lines[5:]) < 1e-3
    rewards = [line["reward"] for line in lines]
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.2
    assert server.adapters() == []
    assert not any(b"-secret" in file.read_bytes() for file in project.run.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("SGLANG_API_KEY", "", "wants a key.*SGLANG_API_KEY.*--api-key"),
        ("SGLANG_API_KEY", "wrong", "refuses.*SGLANG_API_KEY"),
        ("SGLANG_ADMIN_API_KEY", "", "wants a key.*SGLANG_ADMIN_API_KEY.*--admin-api-key"),
        ("SGLANG_ADMIN_API_KEY", API_KEY, "refuses.*SGLANG_ADMIN_API_KEY"),
    ],
)
async def test_wrong_or_missing_key_is_refused_at_the_start(project, files, url, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UserError, match=message):
        await start_and_stop_engine(project, files, url)


@pytest.mark.parametrize(
    ("model", "settings", "flag"),
    [
        pytest.param({}, ["lora.rank=16"], "--max-lora-rank 16", id="rank"),
        pytest.param({"architecture": "qwen3"}, [], "--model-path", id="architecture"),
        pytest.param({"seed": 1}, [], "--model-path", id="weights, which only the probe can tell"),
        pytest.param({"max_position_embeddings": 1024}, ["sampling.max_tokens=250"], "--context-length", id="context"),
    ],
)
async def test_server_that_does_not_fit_the_run_is_refused_on_both_sides(project, url, caplog, model, settings, flag):
    def learner_log():
        return "\n".join(record.getMessage() for record in caplog.records if "learner" in record.name)

    caplog.set_level("INFO", "asyncrl.learner")
    folder = save_model(project.folder / "model", **model)
    async with project.learner(f"model={folder}", *settings) as learner:
        with pytest.raises(UserError, match=flag), only_the_cause():
            await learner.worker(url)
        await until(lambda: flag in learner_log())
    assert project.rollouts() == []


async def test_attached_worker_needs_no_weights_of_its_own(project, files, url, tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("no-weights"))
    (folder / "model.safetensors").unlink()
    async with running_engine(project, ModelFiles(str(folder)), url) as engine:
        reply = await engine.sample(PROMPT, SamplingParams(1))
    assert reply.tokens
    async with project.learner("steps=1") as learner:
        await learner.worker(url, f"rollout.model_path={folder}")
    assert len(project.metrics()) == 1


async def test_server_without_lora_is_refused_with_every_flag_to_change(project, files, tmp_path_factory):
    with running_server(files.name, tmp_path_factory.mktemp("server"), "--dtype bfloat16") as plain:
        with pytest.raises(UserError, match=r"(?s)--enable-lora.*--dtype float32.*--admin-api-key"):
            await start_and_stop_engine(project, files, f"rollout.url={plain.url}")
        with pytest.raises(UserError, match="no /v1"):
            await start_and_stop_engine(project, files, f"rollout.url={plain.url}/v1")


async def test_server_that_comes_back_with_other_weights_gives_no_reply(project, files, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)
    other_model = save_model(tmp_path / "other", seed=1)
    port = free_port()
    replies = []
    with ExitStack() as servers, pytest.raises(UserError, match=r"other weights.*--model-path"):
        first = servers.enter_context(running_server(files.name, tmp_path, LORA_FLAGS, port))
        async with running_engine(project, files, f"rollout.url={first.url}") as engine:
            servers.close()
            await until(lambda: engine._server._healthy is None)
            servers.enter_context(running_server(other_model, tmp_path, LORA_FLAGS, port))
            replies.append(await engine.sample(PROMPT, SamplingParams(2)))
    assert replies == []


async def test_endpoint_judge_reads_the_servers_chat_route(server, project, files, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", API_KEY)
    short_prompt = [{"role": "user", "content": "Which?"}]  # The model's context is 256 tokens.
    monkeypatch.setattr(prompts.JudgePrompt, "_build_messages", lambda *_: short_prompt)
    judge = [f"url={server.url}/v1", "secret=JUDGE_KEY", "max_tokens=1", "attempts=2", "rubric=Be brief."]
    settings = ["group_size=2", *env_keys("kind=pairwise", *(f"judge.{key}" for key in judge))]

    # A random model gives a verdict only when a logit bias forces one.
    for verdict, position_bias in (("A", 1), ("B", -1)):
        token = files.tokenizer.encode(verdict)[0]
        group = await play(project, by_episode("x", "y"), *settings, f"env.letters.judge.args.logit_bias.{token}=100")
        assert [episode.reward for episode in group.episodes] == [0.5, 0.5]
        assert [episode.metrics["position_bias"] for episode in group.episodes] == [position_bias, position_bias]
    with pytest.raises(UserError, match="cannot be read"):
        await play(project, by_episode("x", "y"), *settings)

    monkeypatch.setenv("JUDGE_KEY", "wrong")
    with pytest.raises(UserError, match=r"(?s)401.*judge\.secret"):
        await play(project, by_episode("x", "y"), *settings)


def test_own_loop_samples_its_snapshots_on_the_server(files, url, server, tmp_path):
    adapters_before = server.adapters()
    data = [Datum(ModelInput.from_ints(TOKENS[:-1]), {"target_tokens": TOKENS[1:], "weights": [1.0] * 30})]
    with ServiceClient(server.url, dtype="float32", run_dir=tmp_path) as service:
        trainer = service.create_lora_training_client(files.name, rank=4)
        samplers = []
        forwards = []
        for _ in range(6):
            trainer.forward_backward(data, "cross_entropy")
            trainer.optim_step(AdamParams(learning_rate=0.01))
            samplers.append(trainer.save_weights_and_get_sampling_client())
            forwards.append(trainer.forward(data, "cross_entropy"))
        samples = [sampler.sample(PROMPT, 2, SamplingParams(3), include_prompt_logprobs=True) for sampler in samplers]
        for sample, forward in zip(samples, forwards, strict=True):
            expected = forward.result().loss_fn_outputs[0]["logprobs"].tolist()
            assert sample.result(120).prompt_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    assert server.adapters() == adapters_before


async def test_run_with_top_p_has_no_logprob_gap(project, url):
    project.write_code(NEVER_TIES)
    lines = await project.train(url, "dtype=float32", "max_lag=0", "sampling.top_p=0.9")
    assert all(line["logprob_gap"] < 1e-4 for line in lines)


async def test_teacher_at_a_url_scores_as_its_model_does(project, files, server, url):
    settings = [
        f"teacher.served.url={server.url}",
        "teacher.served.secret=SGLANG_API_KEY",
        "dtype=float32",
        "max_lag=0",
        "steps=8",
    ]
    first, *later = await project.train(*settings)
    assert first["teacher_kl"] == pytest.approx(0, abs=1e-4)  # The server has the model that the run starts from.
    assert max(abs(line["teacher_kl"]) for line in later) > 1e-3  # One step's estimate may be near 0 by chance.
