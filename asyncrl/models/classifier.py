"""A Hugging Face sequence classifier that scores a reply."""

from collections.abc import Sequence
from typing import Any

import jinja2
import torch
import transformers

from asyncrl.config.env import JudgeConfig
from asyncrl.config.services import Placed
from asyncrl.errors import ProblemError, UserError, suggestion
from asyncrl.models.control_tokens import ControlTokens
from asyncrl.models.files import PretrainedFiles
from asyncrl.models.network import pick_device, pick_dtype
from asyncrl.types import Message


class Classifier:
    """Each text is read alone and unpadded, so that its score cannot depend on a pad token or on its neighbours."""

    def __init__(self, settings: JudgeConfig) -> None:
        self._files = files = PretrainedFiles(str(settings.classifier))
        if not any("ForSequenceClassification" in name for name in files.config.architectures or ()):
            raise UserError(f'"{files.name}" is no sequence classifier. Name a language model as judge.model.')
        self._device, self._controls = pick_device(Placed(device=settings.device)), ControlTokens(files.tokenizer)
        self._label = _label({name: int(number) for number, name in files.config.id2label.items()}, settings.label)
        usual = "chat" if files.tokenizer.chat_template else "pair" if self._label is None else "reply"
        self.reads = settings.reads or usual
        if self.reads == "chat" and not files.tokenizer.chat_template:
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
        )
        if missing := sorted(report["missing_keys"]):
            raise UserError(f'"{self._files.name}" has no weights for {missing[0]}, so its scores would be noise.')
        self._model = model.to(self._device).eval()

    @torch.inference_mode()
    def score(self, prompt: Sequence[Message], reply: str) -> float:
        """The label's probability, or the one output of a model that has no labels."""
        inputs = {name: torch.tensor([row], device=self._device) for name, row in self._inputs(prompt, reply).items()}
        logits = self._model(**inputs).logits[0].cpu().double()
        if self._label is None:
            return float(logits[0])
        is_multiple = self._files.config.problem_type == "multi_label_classification"
        return float((logits.sigmoid() if is_multiple else logits.softmax(0))[self._label])

    def _inputs(self, prompt: Sequence[Message], reply: str) -> dict[str, list[int]]:
        tokenizer = self._files.tokenizer
        if self.reads == "chat":
            messages = [*prompt, {"role": "assistant", "content": reply}]
            guarded = [message | {"content": self._controls.guard(message["content"])} for message in messages]
            try:
                text = tokenizer.apply_chat_template(guarded, tokenize=False)
            except jinja2.TemplateError as error:
                raise ProblemError(f"the classifier's chat template refuses these messages: {error}") from None
            return {"input_ids": self._controls.encode(text)[-self._context :]}  # its score is read at the end
        texts = [reply] if self.reads == "reply" else [prompt[-1]["content"], reply or " "]
        inputs = dict(tokenizer(*texts, truncation=True, max_length=self._context, split_special_tokens=True))
        return inputs if inputs["input_ids"] else dict(tokenizer(" "))


def _label(labels: dict[str, int], wanted: str | None) -> int | None:
    if wanted is None and len(labels) == 1:
        return None
    if wanted is None:
        raise UserError(f"the classifier has the labels {', '.join(labels)}. Set judge.label to the one to reward.")
    if wanted not in labels or len(labels) == 1:
        advice = "Remove judge.label." if len(labels) == 1 else suggestion(wanted, labels)
        raise UserError(f'the classifier has no label "{wanted}" to choose. {advice}')
    return labels[wanted]
