"""A turn's work does not grow with the episode's history, and its result is the straightforward one."""

import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl.engines.embedded import caches
from asyncrl.engines.embedded.kv_pool import KVPool
from asyncrl.images.chunks import with_image_indices
from asyncrl.model_input import continued, history_of
from asyncrl.models.base import BaseModel
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.routes import whole_routes
from asyncrl.rollout.routes import RouteTrimmer
from asyncrl.rollout.serialization import to_group
from asyncrl.types import Completion, ModelInput, Trajectory, TrajectoryGroup, Transition, common_prefix
from benchmarks import turns
from benchmarks.harness.tiny import CPU
from tests.test_types import IMAGES


class LineCounter:
    """Counts the lines of Python that this thread runs, with each round of a loop or a comprehension."""

    def __enter__(self):
        self.lines = 0
        self._outer = sys.gettrace()
        sys.settrace(self._trace)
        return self

    def __exit__(self, *error):
        sys.settrace(self._outer)

    def _trace(self, frame, event, argument):
        self.lines += 1
        return self._trace


@pytest.fixture(params=turns.ENVIRONMENTS)
async def play(request, tmp_path):
    """A function that plays a group with so many turns through the `GroupRunner`."""
    project = turns.make_project(tmp_path, request.param)
    files = ModelFiles(str(tmp_path / "model"))
    engine = turns.ScriptedEngine(files, files.tokenizer.encode(turns.REPLIES[request.param] + "<|im_end|>"))
    await turns.play(project, files, engine, 2)
    return lambda count: turns.play(project, files, engine, count)


async def test_later_turns_run_no_more_python_than_earlier_ones(play):
    lines = {}
    for count in (20, 50, 80):
        with LineCounter() as counter:
            await play(count)
        lines[count] = counter.lines
    # Each stretch of 30 turns has one check against the whole chat, and the later check is twice as long.
    assert lines[80] - lines[50] < 1.3 * (lines[50] - lines[20])


async def test_episode_holds_its_history_once_and_not_once_for_each_turn(play):
    peaks = {}
    for count in (40, 160):
        tracemalloc.start()
        await play(count)
        _, peaks[count] = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peaks[160] < 5 * peaks[40]


@pytest.fixture
def cache(files, monkeypatch):
    """A `TreeCache` that lists the tokens that it would compute."""
    cache = caches.TreeCache(BaseModel(files, "float32", CPU))
    cache.computed = []

    def forward(pool, pool_size, queries, recurrence):
        cache.computed += queries
        return torch.zeros(len(queries), 1)

    monkeypatch.setattr(KVPool, "forward", forward)
    return cache


def take_turn(cache, prompts, episodes):
    """Runs one turn of these episodes, in which each has a reply of two tokens and is then told three."""
    cache.extend({episode: history_of(prompts[episode]) for episode in episodes}, 0)
    cache.extend({episode: [7] for episode in episodes}, 0)
    for episode in episodes:
        cache.release(episode)
        prompts[episode] = continued(prompts[episode], [7, 8, 9, 9, 9])


def test_cache_runs_no_more_python_for_a_long_history_than_for_a_short_one(cache):
    prompts = [ModelInput.from_ints([5, episode]) for episode in range(2)]
    lines = []
    for _ in range(200):
        with LineCounter() as counter:
            take_turn(cache, prompts, [0, 1])
        lines.append(counter.lines)
    assert min(lines[-10:]) <= min(lines[10:20])


@pytest.mark.parametrize("batches", [[[0, 1, 2, 3]], [[0, 1], [2, 3]]], ids=["together", "in turn"])
def test_histories_that_wait_for_their_next_turn_are_not_computed_again(cache, monkeypatch, batches):
    monkeypatch.setattr(caches, "_MAX_IDLE_TOKENS", 30)
    prompts = [ModelInput.from_ints([episode] * 4) for episode in range(4)]
    for _ in range(50):
        for episodes in batches:
            take_turn(cache, prompts, episodes)
    assert len(cache.computed) == 4 * 50 * 5


few_tokens = st.lists(st.integers(0, 1), min_size=1, max_size=3)
turn_steps = st.tuples(
    st.sampled_from(["continue", "continue", "continue without the reply", "rebuild", "restart"]),
    st.one_of(few_tokens, st.sampled_from(IMAGES).map(lambda image: [*image.as_tokens(), 1])),
    few_tokens,
    st.sampled_from([0, 0, 1, None]),
)


@settings(deadline=None)
@given(st.lists(st.lists(turn_steps, min_size=1, max_size=7), min_size=1, max_size=3))
def test_group_has_the_tokens_and_routes_that_comparing_whole_prompts_gives(episodes):
    trimmer = RouteTrimmer()
    trajectories = []
    for number, steps in enumerate(episodes):
        transitions = []
        prompt = ModelInput()
        reply = []
        computed = []
        for how, added, next_reply, expert in steps:
            if how == "rebuild":
                prompt = ModelInput.from_ints(prompt.to_ints() + reply + added)
            elif how == "restart":
                prompt = ModelInput.from_ints(added)
            else:
                prompt = continued(prompt, reply + added if how == "continue" else added)
            reply = next_reply
            whole = prompt.to_ints() + reply[:-1]
            routes = None if expert is None else np.arange(expert, expert + len(whole), dtype=np.int16)[:, None, None]
            completion = Completion(reply, [-1.0] * len(reply), [1] * len(reply), "stop", routes=routes)
            completion = trimmer.trim(number, prompt, completion)
            if routes is not None:
                assert np.array_equal(completion.routes, routes[common_prefix(computed, prompt.to_ints()[:-1]) :])
                computed = whole
            transitions.append(Transition(prompt, completion, 0.0, False))
        trajectories.append(Trajectory(transitions, ModelInput()))
    played = TrajectoryGroup(trajectories, [0.0] * len(episodes), [{} for _ in episodes])
    group = to_group(played, [""] * len(episodes), [], 1.0, str)

    numbers = {}
    previous = []
    routes = None
    transitions = [transition for trajectory in trajectories for transition in trajectory.transitions]
    for transition, turn, sent_routes in zip(transitions, group.turns, group.unfold_routes(), strict=True):
        prompt = with_image_indices(transition.ob.to_ints(), numbers)
        assert turn.kept == common_prefix(previous, prompt)
        assert turn.observed.tolist() == prompt[turn.kept :]
        previous = prompt + transition.ac.tokens
        routes = whole_routes(routes, turn.kept, transition.ac.routes, len(previous) - 1)
        assert np.array_equal(sent_routes, routes)
    assert [picture.data for picture in group.images] == [image.data for image in numbers]
