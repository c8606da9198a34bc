"""A model's folder that was not downloaded or copied whole is refused before any weights are loaded."""

import re
import shutil

import pytest
import transformers

from asyncrl.cli.check import check_any
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from benchmarks.harness.runs import Project
from tests.stage_project import CHATS, StageProject

SHARD = "model-00002-of-*"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.fixture(scope="module")
def sharded(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    transformers.AutoModelForCausalLM.from_pretrained(files.name).save_pretrained(folder, max_shard_size="50KB")
    files.tokenizer.save_pretrained(folder)
    return folder


def remove(file):
    file.unlink()


def truncate(file):
    file.write_bytes(file.read_bytes()[:-1])


def leave_empty(file):
    file.write_bytes(b"")


def leave_pointer(file):
    file.write_text(LFS_POINTER)


def leave_link(file):
    file.unlink()
    file.symlink_to("../../blobs/0123")


def stop_downloading(file):
    downloads = file.parent / ".cache/huggingface/download"
    downloads.mkdir(parents=True)
    file.rename(downloads / "0123.incomplete")


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        (SHARD, remove, "model-00002.* is missing"),
        (SHARD, truncate, "model-00002.* bytes, and should have"),
        (SHARD, leave_empty, "model-00002.* is damaged"),
        (SHARD, leave_pointer, "model-00002.* Git LFS pointer"),
        ("*.index.json", remove, "index.json is missing"),
        ("tokenizer.json", leave_pointer, "tokenizer.json is a Git LFS pointer"),
        ("tokenizer.json", remove, "tokenizer"),
        ("tokenizer*", remove, "tokenizer"),
        ("generation_config.json", leave_link, "generation_config.json is a link"),
        ("chat_template.jinja", stop_downloading, "0123.incomplete"),
    ],
)
async def test_check_names_what_is_not_whole(sharded, tmp_path, pattern, damage, cause):
    folder = shutil.copytree(sharded, tmp_path / "model")
    for file in list(folder.glob(pattern)):
        damage(file)
    stage_project = StageProject(tmp_path, folder)
    stage_project.write(CHATS)
    for config in (Project(tmp_path, folder).config, stage_project.config_file("sft")):
        with pytest.raises(UserError) as refusal:
            await check_any(str(config), [])
        assert re.search(cause, str(refusal.value).replace(str(tmp_path), ""))


def test_tokenizer_that_transformers_makes_up_is_refused(family_files, tmp_path):
    for family in ("qwen3", "gemma3"):
        folder = shutil.copytree(family_files(family).folder, tmp_path / family, ignore=shutil.ignore_patterns("tok*"))
        with pytest.raises(UserError, match="lacks its tokenizer files"):
            ModelFiles(str(folder))
