"""The learner computes each token with the experts that sampled it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from asyncrl.learner.validator import GroupValidator, InvalidGroup
from asyncrl.models.layout import layout_of
from asyncrl.protocol.group import Episode, Group
from asyncrl.protocol.routes import PackedRoutes
from asyncrl.store.ledger import Ledger
from asyncrl.weights.adapter import write_peft_folder
from benchmarks import routing_replay
from benchmarks.harness.groups import make_datum, make_turn
from benchmarks.harness.runs import Project
from benchmarks.harness.tiny import make_trainer, reference_logprobs
from tests.families.test_conformance import with_peft
from tests.training.batch import LOSS, PROMPT, SAMPLER_LOGPROB, gradient, relative_error

# One family for each way of weighting the chosen experts.
ROUTER_KINDS = ["qwen2_moe", "gpt_oss", "nemotron_h", "gemma4_moe", "llama4"]
REPLIES = [[30, 31, 32, 33], [30, 31, 34]]
THREE_TURNS = """
from asyncrl import ChatEnv, ChatStep

class Chat(ChatEnv):
    turns = 0

    async def respond(self, reply):
        self.turns += 1
        return ChatStep(sum(map(ord, reply.text)) % 7, "More." if self.turns < 3 else None)
"""


def random_routes(files, tokens, seed):
    shape = layout_of(files).route_shape
    scores = np.random.default_rng(seed).random((tokens, shape.layers, shape.experts))
    return scores.argsort()[:, :, : shape.top_k].astype(np.int16)


def forced_topk(routes, experts):
    """Returns a `torch.topk` with which transformers' own routers choose these routes, layer after layer."""
    topk = torch.topk
    choices = iter(torch.tensor(routes).long().unbind(1))

    def forced(scores, k, *args, **kwargs):
        if scores.shape[-1] != experts:  # It chooses among groups of experts.
            return topk(scores, k, *args, **kwargs)
        indices = next(choices)
        return scores.gather(1, indices), indices

    return forced


@pytest.mark.parametrize("pack_tokens", [1024, 8], ids=["one tree", "with activation checkpointing"])
@pytest.mark.parametrize("family", ROUTER_KINDS)
def test_replayed_pass_equals_transformers_with_its_choices_forced(family, pack_tokens, family_files, tmp_path):
    files = family_files(family)
    trainer = make_trainer(files, pack_tokens=pack_tokens)
    write_peft_folder(tmp_path, trainer.snapshot(), trainer.peft_config)
    reference = with_peft(files, tmp_path)
    data = []
    expected_D = []
    for seed, reply in enumerate(REPLIES):
        # The replies share their first tokens, but only the prompt has the same experts in both.
        routes = np.concatenate([random_routes(files, len(PROMPT), 9), random_routes(files, len(reply), seed)])
        data.append(replace(make_datum(PROMPT, reply), routes=routes[:-1]))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "topk", forced_topk(routes, layout_of(files).route_shape.experts))
            expected_D.append(reference_logprobs(reference, PROMPT, reply))
    (-(torch.cat(expected_D) - SAMPLER_LOGPROB).exp().sum()).backward()

    result = trainer.forward_backward(data, LOSS, 1)

    for logprobs, expected in zip(result.logprobs_D, expected_D, strict=True):
        assert logprobs[len(PROMPT) - 1 :] == pytest.approx(expected.tolist(), abs=1e-4)
    trained = {name.replace(".default", ""): p for name, p in reference.named_parameters() if p.requires_grad}
    assert relative_error(gradient(trainer.parameters), gradient(trained)) < 1e-4
    assert result.replayed_routes == result.computed_tokens * layout_of(files).route_shape.layers
    assert result.changed_routes > result.replayed_routes / 2
    assert result.computed_tokens < sum(datum.model_input.length for datum in data)


def test_token_without_routes_is_sent_where_the_learners_router_chooses(family_files):
    files = family_files("qwen3_moe")
    trainer = make_trainer(files)
    datum = make_datum(PROMPT, REPLIES[0])
    unknown = np.full_like(random_routes(files, datum.model_input.length, 0), -1)
    result = trainer.forward_backward([replace(datum, routes=unknown)], LOSS, 1)
    assert result.logprobs_D[0] == pytest.approx(trainer.forward([datum])[0], abs=1e-6)
    assert result.replayed_routes == 0


async def test_replay_closes_most_of_the_gap_of_a_sampler_whose_routes_flip(family_files):
    gaps = await routing_replay.measure(family_files("deepseek_v3"))
    assert gaps.route_mismatch > 0.01
    assert gaps.with_replay < gaps.without_replay / 3


async def test_routes_of_a_chat_reach_the_learner_in_their_places(family_files, tmp_path):
    project = Project(tmp_path, family_files("qwen3_next").name)
    project.write_code(THREE_TURNS)
    lines = await project.train(f"env.letters.kind={tmp_path}/reward.py:Chat", "max_lag=0", "loss.kl_coef=0.1")
    assert [line["env/letters/sequences"] for line in lines] == [1, 1, 1]
    assert [line["route_mismatch"] for line in lines] == [0, 0, 0]
    assert all(line["logprob_gap"] < 1e-4 for line in lines)

    # Each route is sent once: the prompt's for the whole group, and a turn's only with that turn.
    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        entries, _ = ledger.recorded_step(3)
    group = entries[0].group
    assert all((routes >= 0).all() for routes in group.unfold_routes())
    assert all(turn.routes.tokens <= len(turn.observed) + len(turn.tokens) for turn in group.turns)


async def test_learners_own_choice_differs_once_its_weights_have_moved_on(family_files, tmp_path):
    project = Project(tmp_path, family_files("qwen3_moe").name)
    lines = await project.train("max_lag=3", "steps=5", "optimizer.learning_rate=0.05")
    assert lines[0]["route_mismatch"] == 0
    assert max(line["route_mismatch"] for line in lines if line["lag"] > 0) > 0.01


async def test_worker_that_sends_no_routes_is_trained_on(family_files, tmp_path):
    project = Project(tmp_path, family_files("qwen3_moe").name)
    lines = await project.train("max_lag=0", "rollout.routing_replay=false")
    assert all(line["trained"] > 0 and line["logprob_gap"] < 1e-4 for line in lines)
    assert not any("route_mismatch" in line for line in lines)


@pytest.mark.parametrize(
    ("family", "routes", "reason"),
    [
        ("qwen3", np.zeros((4, 2, 2)), "another model"),
        ("qwen3_moe", np.zeros((4, 3, 2)), "another model"),
        ("qwen3_moe", np.full((4, 2, 2), 8), "an expert that the model lacks"),
        ("qwen3_moe", np.full((4, 2, 2), 300), "an expert that the model lacks"),
    ],
)
async def test_routes_that_do_not_fit_the_model_are_refused(family_files, family, routes, reason):
    turn = make_turn().model_copy(update={"routes": PackedRoutes.pack(routes.astype(np.int16))})
    group = Group(episodes=[Episode(turns=[turn], reward=0.0)], temperature=1.0)
    with pytest.raises(InvalidGroup, match=reason):
        await GroupValidator(family_files(family), ledger=None).validate(group, "null", None)
