"""Tests of the choice of an engine, and of the command that starts SGLang."""

import importlib.util

import pytest
import torch

from asyncrl.config.services import Rollout
from asyncrl.engines.choice import uses_sglang
from asyncrl.engines.sglang.flags import command_line
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.runtime.errors import UserError


@pytest.mark.parametrize(
    ("settings", "cuda", "installed", "expected"),
    [
        ({}, True, True, True),
        ({}, False, True, False),
        ({}, True, False, False),
        ({"device": "cpu"}, True, True, False),
        ({"sglang": {"command": "sglang serve"}}, True, False, True),
        ({"url": "http://127.0.0.1:1"}, False, False, True),
        ({"url": "http://127.0.0.1:1", "engine": "torch"}, True, True, False),
    ],
)
def test_auto_picks_sglang_where_it_can_run(monkeypatch, settings, cuda, installed, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: installed or None)
    assert uses_sglang(Rollout(**settings)) is expected


def test_missing_sglang_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install '\.\[sglang\]'"):
        uses_sglang(Rollout(engine="sglang"))


def test_server_is_started_for_the_run_and_the_users_flags_come_last(project, files):
    config = project.load(
        "dtype=bfloat16",
        'lora.targets=["q_proj", "v_proj"]',
        "rollout.device=cpu",
        "rollout.memory_fraction=0.35",
        "rollout.sglang.command=sglang serve",
        "rollout.sglang.args=--max-device-loras 9",
        "rollout.sglang.tensor_parallel=2",
    )
    command = command_line(config, files, ServedAdapter(files, config.lora, config.dtype))
    assert " ".join(command) == (
        f"sglang serve --model-path {files.name} --dtype bfloat16 --tp-size 2 --enable-lora --max-lora-rank 4 "
        "--lora-target-modules q_proj v_proj --max-device-loras 6 --lora-strict-loading --max-running-requests 128 "
        "--mem-fraction-static 0.35 --log-level-http warning --max-device-loras 9"
    )
