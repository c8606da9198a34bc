"""A run that the first release began keeps the tool format that it was trained with."""

import pytest

from asyncrl.config.stages import SftConfig
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Renderer
from asyncrl.session.first_release import record_defaults
from asyncrl.session.start import as_the_run_began
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from benchmarks.harness.families import save_family_model
from tests.rendering.families import FAMILIES


@pytest.mark.parametrize(
    ("family", "is_first_release", "call"),
    [
        ("lfm2", True, '<tool_call>{"name"'),
        ("gpt_oss", True, '<tool_call>{"name"'),
        ("qwen3_5", True, "<function=tool_name>"),  # The first release knew this format.
        ("lfm2", False, "<|tool_call_start|>"),
    ],
)
def test_resumed_run_keeps_its_tool_format(family, is_first_release, call, tmp_path):
    model = save_family_model(tmp_path / "model", "qwen3", tokenizer=FAMILIES[family].tokenizer())
    files = ModelFiles(str(model))
    config = SftConfig(model=files.name, data="rows.jsonl", run_dir=str(tmp_path))
    with Ledger.open(RunFolder(tmp_path).ledger) as ledger:
        if not is_first_release:
            record_defaults(ledger)
        for key in ("rank", "alpha", "targets"):
            ledger.fact(f"lora.{key}", getattr(config.lora, key))

    resumed = as_the_run_began(None, config, files)

    assert call in Renderer.of(files, resumed.template_args).tool_format.example_call
