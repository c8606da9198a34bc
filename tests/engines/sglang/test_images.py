"""Tests vision-language models on SGLang."""

import pytest

from asyncrl.engines.sglang.prompts import Prompts
from asyncrl.engines.sglang.targets import require_servable
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import UserError
from benchmarks.harness.runs import Project
from benchmarks.harness.tiny import LORA
from tests.engines.sglang.servers import SERVE
from tests.tiny_vision import noise_image, user_message

# SGLang ignores the seed, so a reward that came from the reply could tie within a group.
TWO_TURNS_ENV = """
import random
from PIL import Image
from asyncrl import ChatEnv, ChatStep

class reward(ChatEnv):
    turns = 0

    async def respond(self, reply):
        self.turns += 1
        content = [{"type": "text", "text": "Now"}, {"type": "image", "image": Image.new("RGB", (20, 30), "red")}]
        return ChatStep(random.random(), [{"role": "user", "content": content}] if self.turns == 1 else None)
"""


@pytest.mark.sglang
async def test_learner_agrees_with_the_servers_logprobs_over_two_turns_of_images(tmp_path, vision_files):
    project = Project(tmp_path, vision_files("qwen3_vl").name)
    project.write_code(TWO_TURNS_ENV)
    for number in range(6):
        (tmp_path / f"{number}.png").write_bytes(noise_image(number, (64, 48)))
    project.write_rows([{"prompt": "Say.", "image": f"{number}.png"} for number in range(6)])
    engine = ["rollout.engine=sglang", f"rollout.sglang.command={SERVE}", "dtype=float32"]

    lines = await project.train(*engine, "max_lag=0", "image_args.max_pixels=512")

    assert [line["trained"] for line in lines] == [2, 2, 2]
    assert all(line["logprob_gap"] < 1e-4 for line in lines)


async def test_prompt_that_the_server_would_read_otherwise_is_never_trained_on(vision_files):
    files = vision_files("qwen3_vl")
    model_input = Renderer.of(files).build_generation_prompt([user_message(noise_image(0))])
    prompt = await Prompts(files.images).of(model_input)
    prompt.require_read_as_sent({"prompt_token_ids": [*prompt.expanded, 7]}, [7])
    with pytest.raises(UserError, match="other tokens"):
        prompt.require_read_as_sent({"prompt_token_ids": [*prompt.expanded, 8], "meta_info": {}}, [7])
    with pytest.raises(UserError, match="image"):
        prompt.body([files.images.placeholder])


def test_family_that_it_cannot_adapt_is_refused(vision_files):
    with pytest.raises(UserError, match=r"idefics3.*rollout\.engine"):
        require_servable(vision_files("idefics3"), LORA)
