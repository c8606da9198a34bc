"""Workers on a real server that someone else runs."""

import asyncio
from contextlib import ExitStack
from statistics import fmean

import pytest

from asyncrl import AdamParams, Datum, ServiceClient
from asyncrl.config.schema import Lora
from asyncrl.engines.sglang.client import Client
from asyncrl.envs.judges import prompts
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.store.ledger import Ledger
from asyncrl.types import ModelInput, SamplingParams
from tests.engines.contract import PROMPT, TOKENS, EngineContract, gap
from tests.engines.sglang.servers import ADMIN_KEY, API_KEY, running, serving
from tests.envs.scripted import by_episode, env_keys, play
from tests.runs import Project, only_the_cause, until
from tests.tiny import make_trainer, reference_logprobs, reference_model, save_model

pytestmark = pytest.mark.sglang


@pytest.fixture(scope="module")
def server(files, tmp_path_factory):
    flags = "--dtype float32 --enable-lora --max-lora-rank 8 --lora-target-modules all --max-device-loras 6"
    with serving(
        files.name, tmp_path_factory.mktemp("s"), f"{flags} --api-key {API_KEY} --admin-api-key {ADMIN_KEY}"
    ) as s:
        yield s


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", API_KEY)
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)
    return f"rollout.url={server.url}"


@pytest.fixture
def calls(monkeypatch):
    """The `meta_info` of each reply, as it comes."""
    seen, call = [], Client.call

    async def noting(self, route, *arguments, **options):
        answer = await call(self, route, *arguments, **options)
        seen.extend([answer["meta_info"]] if route == "/generate" else [])
        return answer

    monkeypatch.setattr(Client, "call", noting)
    return seen


class TestContract(EngineContract):
    @pytest.fixture(params=[0, 3], ids=["whole", "in segments"])
    async def engine(self, project, files, url, request):
        async with running(project, files, url, f"rollout.sglang.segment_tokens={request.param}") as engine:
            yield engine


@pytest.mark.parametrize("targets", ["q_proj v_proj", "o_proj", "gate_proj", "gate_proj up_proj down_proj"])
async def test_each_lora_setting_that_is_accepted_samples_what_peft_computes(project, files, url, targets):
    lora = Lora(rank=7, alpha=2.5, targets=targets.split())
    adapter = make_trainer(files, lora=lora, spread=0.5).snapshot()
    async with running(project, files, url, "lora.rank=7", "lora.alpha=2.5", f"lora.targets={lora.targets}") as engine:
        await engine.load(1, adapter)
        reply = await engine.sample(PROMPT, SamplingParams(12, 0.7))
    assert gap(reference_model(files, adapter, lora), TOKENS, reply, 0.7) < 1e-4
    assert gap(reference_model(files), TOKENS, reply, 0.7) > 1e-2


async def test_reply_that_spans_an_update_has_both_versions_with_the_right_logprobs(project, files, url, calls):
    adapters = {version: make_trainer(files, seed=version).snapshot() for version in (1, 2)}
    async with running(project, files, url, "rollout.sglang.segment_tokens=2") as engine:
        await engine.load(1, adapters[1])
        calls.clear()
        long = asyncio.ensure_future(engine.sample(PROMPT, SamplingParams(200, 0)))
        await until(lambda: calls)
        await engine.load(2, adapters[2])
        await engine.unload(1)
        reply = await long
    assert (set(reply.versions), reply.versions) == ({1, 2}, sorted(reply.versions))
    under = {v: reference_logprobs(reference_model(files, adapters[v]), TOKENS, reply.tokens) for v in (1, 2)}
    assert reply.logprobs == pytest.approx([under[v][at].item() for at, v in enumerate(reply.versions)], abs=1e-4)


async def test_groups_prompt_is_computed_once(project, files, url, calls):
    async with running(project, files, url) as engine:
        await engine.load(1, make_trainer(files).snapshot())
        calls.clear()
        await asyncio.gather(*(engine.sample(ModelInput.from_ints(range(2, 202)), SamplingParams(4)) for _ in range(8)))
    assert 200 <= sum(meta["prompt_tokens"] - meta["cached_tokens"] for meta in calls) <= 208


async def test_adapter_that_the_server_evicted_is_loaded_again(project, files, url, server):
    adapter = make_trainer(files).snapshot()
    async with running(project, files, url) as engine:
        await engine.load(1, adapter)
        server.get("/unload_lora_adapter", {"lora_name": server.adapters()[0]}, ADMIN_KEY)
        replies = await asyncio.gather(*(engine.sample(PROMPT, SamplingParams(4 + n)) for n in range(4)))
    assert max(gap(reference_model(files, adapter), TOKENS, reply) for reply in replies) < 1e-4


async def test_more_pinned_versions_than_slots_take_turns(project, files, url, server):
    adapters = {version: make_trainer(files, seed=version).snapshot() for version in range(1, 7)}
    async with running(project, files, url, "max_lag=0") as engine:
        for version, adapter in adapters.items():
            await engine.load(version, adapter)
        replies = await asyncio.gather(*(engine.sample(PROMPT, SamplingParams(6), version) for version in adapters))
        assert len(server.adapters()) == 3
    for adapter, reply in zip(adapters.values(), replies, strict=True):
        assert gap(reference_model(files, adapter), TOKENS, reply) < 1e-4


async def test_two_workers_on_one_server_and_an_embedded_one_train_together(project, url, server):
    async with project.learner(
        "steps=40", "group_size=8", "learner.probe_every=2", "sampling.temperature=0.7"
    ) as learner:
        workers = [learner.add_worker(url), learner.add_worker(url), learner.add_worker()]
        await asyncio.gather(learner.finished, *workers)
    lines = project.metrics()
    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        assert len({entry.worker for entry in ledger.entries() if entry.fate == "trained"}) == 3
    assert 0 < max(line["logprob_gap"] or 0 for line in lines[5:]) < 1e-3
    assert fmean(line["reward"] for line in lines[-5:]) > fmean(line["reward"] for line in lines[:5]) + 0.2
    assert server.adapters() == []
    assert not any(b"-secret" in file.read_bytes() for file in project.run.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("SGLANG_API_KEY", "", "wants a key. Set SGLANG_API_KEY.*--api-key"),
        ("SGLANG_API_KEY", "wrong", "refuses the key. Set SGLANG_API_KEY"),
        ("SGLANG_ADMIN_API_KEY", "", "wants a key. Set SGLANG_ADMIN_API_KEY.*--admin-api-key"),
        ("SGLANG_ADMIN_API_KEY", API_KEY, "refuses the key. Set SGLANG_ADMIN_API_KEY"),
    ],
)
async def test_wrong_or_missing_key_is_refused_at_the_start(project, files, url, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UserError, match=message):
        async with running(project, files, url):
            pass


async def test_server_that_does_not_fit_the_run_is_refused_on_both_sides(url, tmp_path_factory, files, caplog):
    def variant(*arguments, **changes):
        return f"model={save_model(tmp_path_factory.mktemp('model'), *arguments, **changes)}"

    caplog.set_level("INFO", "asyncrl.learner")
    for overrides, flag in (
        (["lora.rank=16"], "--max-lora-rank 16"),
        ([variant("qwen3")], "--model-path"),
        ([variant(seed=1)], "--model-path"),  # the same shape: only the probe can tell
        ([variant(max_position_embeddings=1024), "sampling.max_tokens=250"], "--context-length"),
    ):
        project = Project(tmp_path_factory.mktemp("project"), files.name)
        caplog.clear()
        async with project.learner(*overrides) as learner:
            with pytest.raises(UserError, match=flag), only_the_cause():
                await learner.worker(url)
            await until(lambda flag=flag: any(flag in r.message for r in caplog.records if "learner" in r.name))
        assert project.rollouts() == []


async def test_attached_worker_needs_no_weights_of_its_own(project, files, url, tmp_path_factory):
    bare = save_model(tmp_path_factory.mktemp("bare"))
    (bare / "model.safetensors").unlink()
    async with running(project, ModelFiles(str(bare)), url) as engine:
        assert (await engine.sample(PROMPT, SamplingParams(1))).tokens
    async with project.learner("steps=1") as learner:
        await learner.worker(url, f"rollout.model_path={bare}")
    assert len(project.metrics()) == 1


async def test_server_without_lora_is_refused_with_every_flag_to_change(project, files, tmp_path_factory):
    with serving(files.name, tmp_path_factory.mktemp("s"), "--dtype bfloat16") as plain:
        with pytest.raises(UserError, match=r"(?s)--enable-lora.*--dtype float32.*--admin-api-key"):
            async with running(project, files, f"rollout.url={plain.url}"):
                pass
        with pytest.raises(UserError, match="with no /v1"):
            async with running(project, files, f"rollout.url={plain.url}/v1"):
                pass


async def test_server_that_comes_back_with_other_weights_gives_no_reply(project, files, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)
    flags, replies = "--dtype float32 --enable-lora --max-lora-rank 4 --lora-target-modules all", []
    with ExitStack() as servers, pytest.raises(UserError, match="came back with other weights"):
        first = servers.enter_context(serving(files.name, tmp_path, flags))
        async with running(project, files, f"rollout.url={first.url}") as engine:
            servers.close()
            other = serving(save_model(tmp_path / "other", seed=1), tmp_path, flags, first.url.rpartition(":")[2])
            await until(lambda: engine._server._healthy is None)
            servers.enter_context(other)
            replies.append(await engine.sample(PROMPT, SamplingParams(2)))
    assert replies == []


async def test_endpoint_judge_reads_the_servers_chat_route(server, project, files, monkeypatch):
    """A random model gives a verdict only when it is pushed to."""
    monkeypatch.setenv("JUDGE_KEY", API_KEY)
    judge = f"url={server.url}/v1", "secret=JUDGE_KEY", "max_tokens=1", "attempts=2", "rubric=Be brief."
    keys = "group_size=2", *env_keys("kind=pairwise", *(f"judge.{key}" for key in judge))
    monkeypatch.setattr(
        prompts.JudgePrompt, "_written", lambda *_: [{"role": "user", "content": "Which?"}]
    )  # its context is 256
    for verdict, bias in (("A", 1), ("B", -1)):
        pushed = f"env.letters.judge.args.logit_bias.{files.tokenizer.encode(verdict)[0]}=100"
        group = await play(project, by_episode("x", "y"), *keys, pushed)
        assert [(each.reward, each.metrics["position_bias"]) for each in group.episodes] == [(0.5, bias)] * 2
    with pytest.raises(UserError, match="its reply cannot be read"):
        await play(project, by_episode("x", "y"), *keys)
    monkeypatch.setenv("JUDGE_KEY", "wrong")
    with pytest.raises(UserError, match=r"(?s)answered 401.*judge.secret"):
        await play(project, by_episode("x", "y"), *keys)


def test_own_loop_samples_its_snapshots_on_the_server(files, url, server, tmp_path):
    before = server.adapters()
    with ServiceClient(server.url, dtype="float32", run_dir=tmp_path) as service:
        trainer, snapshots = service.create_lora_training_client(files.name, rank=4), []
        data = [Datum(ModelInput.from_ints(TOKENS[:-1]), {"target_tokens": TOKENS[1:], "weights": [1.0] * 30})]
        for _ in range(6):
            trainer.forward_backward(data, "cross_entropy")
            trainer.optim_step(AdamParams(learning_rate=0.01))
            snapshots.append((trainer.save_weights_and_get_sampling_client(), trainer.forward(data, "cross_entropy")))
        futures = [
            sampler.sample(PROMPT, 2, SamplingParams(3), include_prompt_logprobs=True) for sampler, _ in snapshots
        ]
        for future, (_, forward) in zip(futures, snapshots, strict=True):
            expected = forward.result().loss_fn_outputs[0]["logprobs"].tolist()
            assert future.result(120).prompt_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    assert server.adapters() == before
