"""A model's folder, and all that can be known of the model without loading its weights."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import transformers

from asyncrl.config.schema import Common
from asyncrl.errors import UserError, first_line
from asyncrl.images.chunks import IMAGE_TOKENS_BELOW, ImageToken
from asyncrl.models import hub
from asyncrl.models.image_reader import ImageReader

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHT_FILES = ["model*.safetensors"]
PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
_UNBOUNDED_CONTEXT = 1 << 20


class PretrainedFiles:
    """A hub model or a folder. Its weights are downloaded only when `weights_folder` is asked for."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name, self.is_folder = name, Path(name).is_absolute()
        folder = Path(name) if self.is_folder else hub.model_folder(name, revision, _SMALL_FILES, _has_tokenizer)
        self.folder, self.commit = folder, None if self.is_folder else folder.name
        if not (folder / "config.json").is_file():
            fault = "has no config.json" if folder.is_dir() else "is not a folder"
            raise UserError(f"The model {folder} {fault}. Name a hub model, or a folder from save_pretrained.")
        try:
            self.config: Any = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if (template := folder / "chat_template.json").exists():  # a processor's, which goes before the tokenizer's
                self.tokenizer.chat_template = json.loads(template.read_bytes())["chat_template"]
            # Only the end tokens are read from the generation config: its sampling defaults must never apply.
            generation = folder / "generation_config.json"
            ends = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
        except Exception as error:  # transformers raises many kinds for a damaged or foreign folder
            raise UserError(f'Cannot read model "{name}": {first_line(error)}') from None
        self.context: int = (
            getattr(self.config.get_text_config(), "max_position_embeddings", None) or _UNBOUNDED_CONTEXT
        )
        ends = ends if isinstance(ends, list) else [ends]
        self.end_tokens: frozenset[int] = frozenset({*ends, self.tokenizer.eos_token_id} - {None})

    @cached_property
    def weights_folder(self) -> Path:
        patterns = _SMALL_FILES + _WEIGHT_FILES
        folder = Path(self.name) if self.is_folder else hub.model_folder(self.name, self.commit, patterns, _has_weights)
        if not _has_weights(folder):
            raise UserError(f'Model "{self.name}" lacks its model.safetensors files. Other formats are not read.')
        return folder


class ModelFiles(PretrainedFiles):
    """Of a causal language model, which may also read images."""

    def __init__(self, name: str, revision: str | None = None, image_args: Mapping[str, Any] | None = None) -> None:
        super().__init__(name, revision)
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.config), None)
        seeing = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(self.config), None)
        if self.config.is_encoder_decoder or not (causal or seeing):
            raise UserError(f'"{name}" is a {self.config.model_type} model. Set model to a causal language model.')
        self.loader: Any = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
        sees = seeing is not None and causal in (None, seeing) and hasattr(self.config, "vision_config")
        self.images = ImageReader(name, self.folder if sees else None, image_args)
        self.vocab_size: int = self.config.get_text_config().vocab_size

    @classmethod
    def of(cls, config: Common, own_copy: str | None = None) -> Self:
        return cls(own_copy or config.model, config.revision, config.image_args)

    def prompt_fault(self, tokens: Sequence[int], context: int) -> str | None:
        """Why the model cannot reply to this prompt, if it cannot."""
        if not tokens:
            return "the prompt is empty."
        if len(tokens) >= context:
            return (
                f"the prompt has {len(tokens)} tokens, which leaves no room for a reply in a context of {context}. "
                "Shorten it, or use a model (or an SGLang --context-length) with a longer one."
            )
        strays = (
            [token for token in tokens if token < 0 and not isinstance(token, ImageToken)] if min(tokens) < 0 else []
        )
        if strays and min(strays) < IMAGE_TOKENS_BELOW:
            return "an image's tokens have been through an array, and so lost their image. Keep them in a list."
        if strays or max(tokens) >= self.vocab_size:
            return f"the prompt has a token outside the model's vocabulary of {self.vocab_size}."
        return None

    def reply_text(self, tokens: list[int]) -> str:
        """All of a reply but its end token."""
        shown = tokens[:-1] if tokens[-1] in self.end_tokens else tokens
        return str(self.tokenizer.decode(shown, clean_up_tokenization_spaces=False))

    def tokenizer_json(self) -> str | None:
        """As the tokenizers library reads it, if it is one of that library's."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        return backend.to_str() if backend else None

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        """And the image processor's."""
        files = [self.folder / name for name in PROCESSOR_FILES if self.images.sees and (self.folder / name).exists()]
        processor = ["".join(file.read_text("utf-8", "replace").split()) for file in files]
        return _digest([sorted(self.tokenizer.get_vocab().items()), self.tokenizer.chat_template, *processor])

    @cached_property
    def fingerprint(self) -> str:
        """Equal for copies of one model, however they are sharded: the tokenizer, and the start of each tensor."""
        openings = {}
        for shard in _shards(self.weights_folder):
            try:
                openings.update(_tensor_openings(shard))
            except (ValueError, KeyError):
                raise UserError(f"{shard} is damaged. Download or copy it again.") from None
        return _digest([sorted(openings.items()), self.tokenizer_fingerprint])


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "config.json").exists() and any(folder.glob("tokenizer*"))


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError):
        raise UserError(f"{index} is damaged. Download or copy it again.") from None


def _has_weights(folder: Path) -> bool:
    return all(shard.exists() for shard in _shards(folder))


def _tensor_openings(shard: Path) -> dict[str, str]:
    openings, size = {}, shard.stat().st_size
    with shard.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(header_size, size)))
        header.pop("__metadata__", None)
        for name, tensor in header.items():
            start, end = (8 + header_size + offset for offset in tensor["data_offsets"])
            if end > size:
                raise ValueError("cut short")
            file.seek(start)
            openings[name] = hashlib.sha256(file.read(min(end - start, 1 << 16))).hexdigest()
    return openings
