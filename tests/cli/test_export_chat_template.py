"""An exported model is offered tools as it was in training."""

import pytest
import transformers

from asyncrl import Renderer
from asyncrl.cli.export.command import export
from benchmarks.harness.runs import Project
from benchmarks.harness.tiny import save_model
from tests.rendering.families import SCHEMAS, user
from tests.stage_project import CHATS

OWN_TOOLS = '''
from asyncrl import ChatEnv, ChatStep
def ping():
    """Pings."""
class reward(ChatEnv):
    tools = [ping]
    async def respond(self, reply):
        return ChatStep(len(reply.text))
'''


def assert_offers_tools_as_in_training(folder, tokenizer):
    exported = transformers.AutoTokenizer.from_pretrained(folder)
    served = exported.apply_chat_template([user("Hi")], tools=SCHEMAS, add_generation_prompt=True)
    assert (
        served["input_ids"] == Renderer(tokenizer).with_tools(SCHEMAS).build_generation_prompt([user("Hi")]).to_ints()
    )


async def test_run_whose_chat_has_its_own_tools_exports_their_prompt(tmp_path, files):
    project = Project(tmp_path, save_model(tmp_path / "model", max_position_embeddings=1024))
    project.write_code(OWN_TOOLS)
    await project.train("steps=1")
    export(project.run, tmp_path / "out", "latest", True, "float32")
    assert_offers_tools_as_in_training(tmp_path / "out", files.tokenizer)


@pytest.mark.parametrize("has_tools", [True, False])
async def test_sft_run_exports_the_tool_prompt_only_if_its_rows_had_tools(stage_project, files, tmp_path, has_tools):
    stage_project.write([*CHATS, CHATS[0] | {"tools": [{"name": "f"}] if has_tools else []}])
    await stage_project.run("sft", "steps=1")
    export(tmp_path / "sft", tmp_path / "out", "latest", False, "float32")
    if has_tools:
        assert_offers_tools_as_in_training(tmp_path / "out", files.tokenizer)
    else:
        assert (
            transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == files.tokenizer.chat_template
        )
