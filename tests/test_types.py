"""A prompt that was continued turn by turn behaves as one that was built from all of its tokens."""

import copy
import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.images.chunks import ImageChunk, image_of, images_in
from asyncrl.model_input import continued, history_of, last_tokens
from asyncrl.types import EncodedTextChunk, ModelInput

IMAGES = [ImageChunk(bytes([number]), expected_tokens=2 + number) for number in range(2)]
pieces = st.one_of(st.lists(st.integers(-1, 3), max_size=3), st.sampled_from(IMAGES).map(ImageChunk.as_tokens))
additions = st.lists(pieces, max_size=3).map(lambda runs: [token for run in runs for token in run])


@given(st.lists(st.tuples(st.integers(1, 3), additions), max_size=8), st.slices(12))
def test_continued_prompt_equals_the_one_built_from_its_tokens_even_if_another_branches_off(steps, part):
    prompts = [(ModelInput(), [])]
    for back, added in steps:
        prompt, tokens = prompts[-min(back, len(prompts))]
        prompts.append((continued(prompt, added), tokens + added))
    for prompt, tokens in prompts[1:]:
        plain = ModelInput.from_ints(tokens)
        assert [chunk.length for chunk in prompt.chunks] == [chunk.length for chunk in plain.chunks]
        assert (prompt, hash(prompt), repr(prompt)) == (plain, hash(plain), repr(plain))
        assert prompt.to_ints() == tokens
        assert list(map(image_of, prompt.to_ints())) == list(map(image_of, tokens))
        assert prompt.length == len(tokens)
        assert last_tokens(prompt, 3) == tokens[-3:]
        history = history_of(prompt)
        assert list(history) == np.asarray(history).tolist() == tokens
        assert history[part] == tokens[part]
        assert images_in(history) == images_in(tokens)
        assert history.highest_id == max([0, *tokens])
        assert history.lowest_id == min([0, *(token for token in tokens if not image_of(token))])


@pytest.fixture
def prompt():
    return continued(continued(ModelInput.from_ints([1]), [2]), [3])


def test_continued_prompt_can_be_copied_and_changed_like_any_other(prompt):
    assert copy.deepcopy(prompt) == ModelInput.from_ints([1, 2, 3])
    assert prompt.append_int(4).to_ints() == [1, 2, 3, 4]
    assert dataclasses.replace(prompt, chunks=[EncodedTextChunk([5])]).to_ints() == [5]
    assert dataclasses.asdict(prompt) == {"chunks": ({"tokens": (1, 2, 3)},)}


def test_changing_a_prompts_list_of_tokens_does_not_change_the_prompt(prompt):
    prompt.to_ints().clear()
    assert prompt.to_ints() == [1, 2, 3]


@pytest.mark.parametrize("token", [-1, 10**6, 10**30])
def test_token_outside_the_vocabulary_is_still_refused_many_turns_later(files, prompt, token):
    later = continued(continued(prompt, [token]), [4])
    assert files.prompt_error(history_of(prompt), 100) is None
    assert "vocabulary" in files.prompt_error(history_of(later), 100)
