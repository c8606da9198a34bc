"""A Hugging Face sequence classifier, whole or as a PEFT folder, that scores a reply."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import safetensors
import torch
import transformers

from asyncrl.config.env import JudgeConfig
from asyncrl.config.services import Placed
from asyncrl.models.base import pick_device, pick_dtype
from asyncrl.models.chats import ChatReader
from asyncrl.models.files import ModelFiles, PretrainedFiles
from asyncrl.runtime.errors import UserError, first_line, suggestion
from asyncrl.types import Message
from asyncrl.weights.adapter import Attribute, attributes_of, notes


class Classifier:
    """Each text is read alone and unpadded, so that its score cannot depend on a pad token or on its neighbours."""

    def __init__(self, settings: JudgeConfig) -> None:
        name = str(settings.classifier)
        folders = (Path(name), Path(name, "adapter")) if Path(name).is_absolute() else ()
        self._adapter = next((each for each in folders if (each / "adapter_config.json").exists()), None)
        self._device, self._scale = pick_device(Placed(device=settings.device)), Attribute("")
        if self._adapter:
            self._files, labels = self._open_adapter(self._adapter, settings.label)
        else:
            self._files = PretrainedFiles(name)
            if not any("ForSequenceClassification" in each for each in self._files.config.architectures or ()):
                raise UserError(f'"{name}" is no sequence classifier. Name a language model as judge.model.')
            labels = {label: int(number) for number, label in self._files.config.id2label.items()}
        files, self._outputs, self._label = self._files, len(labels), _label(labels, settings.label)
        self._is_raw, self._chats = self._label is None or bool(self._scale.name), ChatReader(files)
        self._is_raw |= files.config.problem_type == "regression"
        usual = "chat" if files.tokenizer.chat_template or self._scale.name else "pair" if self._is_raw else "reply"
        self.reads = settings.reads or usual
        if self.reads == "chat" != usual:
            raise UserError(f'"{files.name}" has no chat template. Set judge.reads to "reply" or "pair".')
        self._context: int = min(files.tokenizer.model_max_length, files.context)
        self._model: Any = None

    def load(self) -> None:
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            self._files.weights_folder,
            dtype=getattr(torch, pick_dtype("auto", self._device)),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **({"num_labels": self._outputs} if self._adapter else {}),
        )
        if self._adapter:
            model = peft.PeftModel.from_pretrained(model, self._adapter, torch_device="cpu")
        elif missing := sorted(report["missing_keys"]):
            raise UserError(f'"{self._files.name}" has no weights for {missing[0]}, so its scores would be noise.')
        self._model = model.to(self._device).eval()

    @torch.inference_mode()
    def score(self, prompt: Sequence[Message], reply: str) -> float:
        """The label's probability, or a reward model's output."""
        inputs = {name: torch.tensor([row], device=self._device) for name, row in self._inputs(prompt, reply).items()}
        logits = self._model(**inputs).logits[0].cpu().double()
        if self._is_raw:
            return self._scale.mean + self._scale.spread * float(logits[self._label or 0])
        is_multiple = self._files.config.problem_type == "multi_label_classification"
        return float((logits.sigmoid() if is_multiple else logits.softmax(0))[self._label])

    def _open_adapter(self, folder: Path, wanted: str | None) -> tuple[PretrainedFiles, dict[str, int]]:
        """Gives its base model and its labels."""
        try:
            config = json.loads((folder / "adapter_config.json").read_bytes())
            attributes = attributes_of(config)
            with safetensors.safe_open(folder / "adapter_model.safetensors", "pt") as file:
                heads = [key for key in file.keys() if re.search(r"(score|classifier|out_proj)\.weight$", key)]  # noqa: SIM118
                outputs = file.get_slice(heads[-1]).get_shape()[0] if heads else 0
        except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
            raise UserError(f"Cannot read the adapter in {folder}: {first_line(error)}") from None
        if config.get("task_type") != "SEQ_CLS" or not outputs:
            raise UserError(f"{folder} is no reward model. Train one with `asyncrl reward-model`.")
        files = ModelFiles if attributes else PretrainedFiles
        base = files(config["base_model_name_or_path"], config.get("revision"))
        if isinstance(base, ModelFiles) and base.fingerprint != notes(config)["model"]:
            raise UserError(f'"{base.name}" is no longer the model that {folder} was trained on. Restore it.')
        names = [each.name for each in attributes] or [f"LABEL_{number}" for number in range(outputs)]
        labels = {name: number for number, name in enumerate(names)}
        if attributes:
            self._scale = attributes[_label(labels, wanted) or 0]
        return base, labels

    def _inputs(self, prompt: Sequence[Message], reply: str) -> dict[str, list[int]]:
        tokenizer = self._files.tokenizer
        if self.reads == "chat":
            tokens = self._chats.tokens([*prompt, {"role": "assistant", "content": reply}])
            return {"input_ids": tokens[-self._context :]}  # its score is read at the end
        texts = [reply] if self.reads == "reply" else [prompt[-1]["content"], reply or " "]
        inputs = dict(tokenizer(*texts, truncation=True, max_length=self._context, split_special_tokens=True))
        return inputs if inputs["input_ids"] else dict(tokenizer(" "))


def _label(labels: dict[str, int], wanted: str | None) -> int | None:
    if len(labels) == 1 and wanted in (None, *labels):
        return None
    if wanted is None:
        raise UserError(f"the classifier has the labels {', '.join(labels)}. Set judge.label to the one to reward.")
    if wanted not in labels:
        advice = "Remove judge.label." if len(labels) == 1 else suggestion(wanted, labels)
        raise UserError(f'the classifier has no label "{wanted}" to choose. {advice}')
    return labels[wanted]
