"""Scores a reply with a Hugging Face sequence classifier, which is a whole model or a PEFT folder."""

import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import peft
import safetensors
import torch
import transformers

from asyncrl.config.env import JudgeConfig
from asyncrl.config.services import Placed
from asyncrl.models.chats import ChatTokenizer
from asyncrl.models.device import pick_device, pick_dtype
from asyncrl.models.files import ModelFiles, PretrainedFiles
from asyncrl.models.reward_model import RewardModel
from asyncrl.runtime.errors import UserError, first_line, suggestion
from asyncrl.types import Message
from asyncrl.weights.adapter import Attribute, attributes_of, notes

_HEAD_WEIGHT = re.compile(r"(score|classifier|out_proj)\.weight$")


class _Description(NamedTuple):
    """What is known of a classifier before its weights are loaded."""

    files: PretrainedFiles
    labels: dict[str, int]
    attributes: Sequence[Attribute] = ()
    """The scale of each output, if `asyncrl reward-model` trained it."""


class Classifier:
    """Reads each text alone and unpadded, so that its score cannot depend on a pad token or on its neighbours."""

    def __init__(self, settings: JudgeConfig) -> None:
        name = str(settings.classifier)
        self._device = pick_device(Placed(device=settings.device))
        self._adapter_folder = _find_adapter(name)
        description = _describe_adapter(self._adapter_folder) if self._adapter_folder else _describe_model(name)
        files = description.files
        self._files = files
        self._output_count = len(description.labels)
        self._output = _choose_output(description.labels, settings.label)
        self._scale = description.attributes[self._output] if description.attributes else Attribute("")
        is_ours = bool(self._scale.name)
        self._is_regression = self._output_count == 1 or is_ours or files.config.problem_type == "regression"

        reads_chats = bool(files.tokenizer.chat_template) or is_ours
        if settings.reads == "chat" and not reads_chats:
            raise UserError(f'"{files.name}" has no chat template. Set judge.reads to "reply" or "pair".')
        plain_input = "pair" if self._is_regression else "reply"
        self.reads = settings.reads or ("chat" if reads_chats else plain_input)
        self._chats = ChatTokenizer(files)
        self._context: int = min(files.tokenizer.model_max_length, files.context)
        self._model: Any = None

    def load(self) -> None:
        dtype = getattr(torch, pick_dtype("auto", self._device))
        if self._adapter_folder and isinstance(self._files, ModelFiles):
            model: Any = RewardModel(self._files, self._adapter_folder, dtype)
        else:
            model = self._load_classifier(dtype)
        self._model = model.to(self._device).eval()

    def _load_classifier(self, dtype: torch.dtype) -> Any:
        new_head = {"num_labels": self._output_count} if self._adapter_folder else {}
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            self._files.weights_folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,
            output_loading_info=True,
            **new_head,
        )
        if self._adapter_folder:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", message=".*missing adapter keys")  # peft would leave those at zero.
                try:
                    return peft.PeftModel.from_pretrained(model, self._adapter_folder, torch_device="cpu")
                except UserWarning:
                    raise UserError(
                        f"{self._adapter_folder} does not fit {type(model).__name__}, so its scores would be noise. "
                        "Merge it with peft, and name that as judge.classifier."
                    ) from None
        if missing := sorted(report["missing_keys"]):
            raise UserError(f'"{self._files.name}" has no weights for {missing[0]}, so its scores would be noise.')
        return model

    @torch.inference_mode()
    def score(self, prompt: Sequence[Message], reply: str) -> float:
        """Returns the label's probability, or a reward model's output."""
        inputs = {name: torch.tensor([row], device=self._device) for name, row in self._inputs(prompt, reply).items()}
        logits = self._model(**inputs).logits[0].cpu().double()
        if self._is_regression:
            return self._scale.mean + self._scale.spread * float(logits[self._output])
        is_multi_label = self._files.config.problem_type == "multi_label_classification"
        probs = logits.sigmoid() if is_multi_label else logits.softmax(0)
        return float(probs[self._output])

    def _inputs(self, prompt: Sequence[Message], reply: str) -> dict[str, list[int]]:
        if self.reads == "chat":
            tokens = self._chats.tokens([*prompt, {"role": "assistant", "content": reply}])
            if isinstance(self._model, RewardModel):  # transformers' classifiers do this themselves.
                tokens = self._chats.without_trailing_padding(tokens)
            return {"input_ids": tokens[-self._context :]}  # The score is read at the end, so the end is kept.
        tokenizer = self._files.tokenizer
        texts = [reply] if self.reads == "reply" else [prompt[-1]["content"], reply or " "]
        inputs = dict(tokenizer(*texts, truncation=True, max_length=self._context, split_special_tokens=True))
        return inputs if inputs["input_ids"] else dict(tokenizer(" "))


def _find_adapter(name: str) -> Path | None:
    """Returns the PEFT folder that the name stands for, itself or as a run folder. A whole model has none."""
    if Path(name).is_absolute():
        for folder in (Path(name), Path(name, "adapter")):
            if (folder / "adapter_config.json").exists():
                return folder
    return None


def _describe_model(name: str) -> _Description:
    files = PretrainedFiles(name)
    architectures = files.config.architectures or ()
    if not any("ForSequenceClassification" in architecture for architecture in architectures):
        raise UserError(f'"{name}" is no sequence classifier. Name a language model as judge.model.')
    labels = {label: int(number) for number, label in files.config.id2label.items()}
    return _Description(files, labels)


def _describe_adapter(folder: Path) -> _Description:
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        attributes = attributes_of(config)
        output_count = _count_outputs(folder / "adapter_model.safetensors")
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read the adapter in {folder}: {first_line(error)}") from None
    if config.get("task_type") != "SEQ_CLS" or not output_count:
        raise UserError(f"{folder} is no reward model. Train one with `asyncrl reward-model`.")

    base_name = config["base_model_name_or_path"]
    if not attributes:
        labels = {f"LABEL_{number}": number for number in range(output_count)}
        return _Description(PretrainedFiles(base_name, config.get("revision")), labels)
    base = ModelFiles(base_name, config.get("revision"))
    if base.fingerprint != notes(config)["model"]:
        raise UserError(f'"{base.name}" is no longer the model that {folder} was trained on. Restore it.')
    labels = {attribute.name: number for number, attribute in enumerate(attributes)}
    return _Description(base, labels, attributes)


def _count_outputs(weights: Path) -> int:
    """Returns the number of outputs of the head in an adapter's weights, or 0 if they have no head."""
    with safetensors.safe_open(weights, "pt") as file:
        heads = list(filter(_HEAD_WEIGHT.search, file.keys()))
        return int(file.get_slice(heads[-1]).get_shape()[0]) if heads else 0


def _choose_output(labels: dict[str, int], wanted: str | None) -> int:
    """Returns the index of the output that `judge.label` names."""
    if len(labels) == 1 and wanted in (None, *labels):
        return 0
    if wanted is None:
        raise UserError(f"the classifier has the labels {', '.join(labels)}. Set judge.label to the one to reward.")
    if wanted not in labels:
        advice = "Remove judge.label." if len(labels) == 1 else suggestion(wanted, labels)
        raise UserError(f'the classifier has no label "{wanted}" to choose. {advice}')
    return labels[wanted]
