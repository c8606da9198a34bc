"""Gives an exported model a chat template that offers tools as its training did."""

import json
import logging
from pathlib import Path

from asyncrl.config import Config
from asyncrl.config.stages import RewardModelConfig, StageConfig
from asyncrl.data.rows import normalize_row
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.export import chat_template_to_export
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.session.first_release import with_first_release_tools
from asyncrl.stages.reading import open_data
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger

log = logging.getLogger(__name__)


def write_chat_template(run: RunFolder, files: ModelFiles, target: Path) -> None:
    """Replaces the chat template in `target` if the run used tools, and asyncrl wrote what the template could not."""
    config = with_first_release_tools(run.read_config(), files, run)
    template = chat_template_to_export(files.tokenizer, files.images, config.template_args)
    if template is None or not _used_tools(run, files):
        return
    (target / "chat_template.jinja").write_text(template, "utf-8")  # This takes precedence over tokenizer_config.json.
    processor_template = target / "chat_template.json"
    if processor_template.exists():
        processor_template.write_text(json.dumps({"chat_template": template}), "utf-8")


def _used_tools(run: RunFolder, files: ModelFiles) -> bool:
    config = run.read_config()
    if isinstance(config, Config):
        if any(env.tools for env in config.env.values()):
            return True
        with Ledger.open(run.ledger) as ledger:  # A `ChatEnv` may have tools of its own, and then reports this metric.
            return any(name.endswith("/tool_calls") for line in ledger.step_metrics(after=-1) for name in line)
    if isinstance(config, RewardModelConfig):
        return False
    try:
        return _data_has_tools(config)
    except UserError as error:
        # The new template renders a chat without tools as the model's own does, so assuming tools does no harm.
        log.debug("Cannot tell whether the run used tools: %s", error)
        return bool(files.tokenizer.chat_template)


def _data_has_tools(config: StageConfig) -> bool:
    """Returns whether a row offers or calls a tool. Raises `UserError` if the data is not a file that can be read."""
    if config.data is None:
        raise UserError("its batches came from a builder.")
    if RunFolder(config.data).ledger.exists():
        raise UserError("its data is another run's rollouts.")
    data = open_data(config.data, "data")
    for index in data.indices:
        try:
            row = normalize_row(data.row(index))
        except ProblemError:
            continue
        messages = [item for value in row.values() if isinstance(value, list) for item in value]
        has_call = any(isinstance(message, dict) and message.get("tool_calls") for message in messages)
        if has_call or row.get("tools") or row.get("functions"):
            return True
    return False
