"""A model's folder, and all that can be known of the model without loading its weights."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import transformers

from asyncrl.config.schema import Common
from asyncrl.images.chunks import IMAGE_TOKENS_BELOW
from asyncrl.images.token_history import TokenHistory
from asyncrl.models import hub
from asyncrl.models.family import family_of
from asyncrl.models.image_reader import ImageReader
from asyncrl.models.quantisation import Quantisation, stays_quantised
from asyncrl.models.weight_files import (
    UNSHARDED_WEIGHTS,
    StoredTensor,
    require_finished_download,
    shard_names,
    stored_tensors,
    weight_files,
)
from asyncrl.runtime.errors import UserError, first_line

log = logging.getLogger(__name__)

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_UNBOUNDED_CONTEXT = 1 << 20
_HASHED_BYTES_PER_TENSOR = 1 << 16


class PretrainedFiles:
    """The config, tokenizer and weight files of a hub model or a folder.

    A name that is an absolute path is a folder. A hub model's weights are downloaded on first use.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name = name
        self.is_folder = Path(name).is_absolute()
        self.folder = Path(name) if self.is_folder else hub.download_metadata(name, revision)
        self.commit = None if self.is_folder else self.folder.name
        require_finished_download(self.folder)
        if not (self.folder / "config.json").is_file():
            fault = "has no config.json" if self.folder.is_dir() else "is not a folder"
            raise UserError(f"The model {self.folder} {fault}. Name a hub model, or a folder from save_pretrained.")
        try:
            self.config: Any = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            self.tokenizer: Any = _load_tokenizer(self.folder)
            generation_end_tokens = read_generation_end_tokens(self.folder)
        except Exception as error:  # transformers raises many kinds for a damaged or foreign folder
            raise UserError(f'Cannot read model "{name}": {first_line(error)}') from None
        if self.tokenizer.get_vocab().keys() <= {*self.tokenizer.added_tokens_encoder, "▁"}:
            # transformers makes up a tokenizer that has only special tokens, and that drops all text.
            raise UserError(f'Model "{name}" lacks its tokenizer files, such as tokenizer.json. Download them.')
        max_positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        self.context: int = max_positions or _UNBOUNDED_CONTEXT
        end_tokens = {*generation_end_tokens, self.tokenizer.eos_token_id}
        self.end_tokens: frozenset[int] = frozenset(end_tokens - {None})

    @cached_property
    def weights_folder(self) -> Path:
        """The model's folder, once all of its weights are in it."""
        _ = self.stored_tensors
        return self.folder

    @cached_property
    def stored_tensors(self) -> dict[str, StoredTensor]:
        """The tensors in the weight files, by their names there. It refuses a file that is missing or damaged."""
        if not self.is_folder and not weight_files(self.folder):
            hub.download_weights(self.name, self.folder, shard_names(self.folder))
            # transformers loads this file wherever it exists, even beside shards.
            hub.download_weights(self.name, self.folder, [UNSHARDED_WEIGHTS])
        return stored_tensors(self.folder)


class ModelFiles(PretrainedFiles):
    """The files of a causal language model, which may also read images."""

    def __init__(self, name: str, revision: str | None = None, image_args: Mapping[str, Any] | None = None) -> None:
        super().__init__(name, revision)
        causal_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.config), None)
        vision_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(self.config), None)
        if self.config.is_encoder_decoder or not (causal_class or vision_class):
            raise UserError(f'"{name}" is a {self.config.model_type} model. Set model to a causal language model.')
        self.family = family_of(self.config)
        has_vision_tower = vision_class is not None and hasattr(self.config, "vision_config")
        self.has_text_only_class = has_vision_tower and causal_class not in (None, vision_class)
        """Whether transformers can also load its language model alone, under other layer names, as for Qwen3.5."""
        # An adapter has to load on the class that the model is published as. An unknown family may need its text class.
        loads_vision_class = causal_class is None or (self.has_text_only_class and self.family.name != "")
        self.loader: Any = (
            transformers.AutoModelForImageTextToText if loads_vision_class else transformers.AutoModelForCausalLM
        )
        reads_images = has_vision_tower and (loads_vision_class or not self.has_text_only_class)
        self.images = ImageReader(name, self.folder if reads_images else None, image_args)
        self.vocab_size: int = self.config.get_text_config().vocab_size

    @classmethod
    def from_config(cls, config: Common, own_copy: str | None = None) -> Self:
        """Opens a run's model, or the copy of it that this machine has under another name."""
        return cls(own_copy or config.model, config.revision, config.image_args)

    @cached_property
    def quantisation(self) -> Quantisation:
        return Quantisation(self.name, self.config)

    def require_trainable(self) -> None:
        """Refuses damaged weights, and a quantisation that cannot be undone. It downloads nothing."""
        quantisation = self.quantisation
        if self.is_folder or weight_files(self.folder):
            quantisation.require_readable(self.stored_tensors)
        if self.is_folder and not (self.folder / "tokenizer_config.json").exists():  # A few models have none.
            log.warning("%s has no tokenizer_config.json. If the model has one, download it.", self.folder)

    def load(self, dtype: Any, takes_adapter: bool = True, **arguments: Any) -> Any:
        """Loads the model on the CPU, with plain weights of this dtype. `arguments` go to `from_pretrained`.

        A model that takes no adapter, such as a judge, may stay quantised in any way that transformers can run.
        """
        has_plain_weights = takes_adapter or not stays_quantised(self.config)
        if has_plain_weights:
            self.quantisation.require_readable(self.stored_tensors)
            arguments |= self.quantisation.loading_arguments()
            # transformers would fetch code from the hub, chosen for inference on the CPU that the model is loaded on.
            arguments["use_kernels"] = False
        model, report = self.loader.from_pretrained(
            self.weights_folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **arguments,
        )
        if missing := sorted(report["missing_keys"]):
            raise UserError(f'Model "{self.name}" has no weights for {missing[0]}. Is it a causal language model?')
        if has_plain_weights:
            self.quantisation.cast_dequantised(model, dtype)
        return model

    def prompt_error(self, tokens: Sequence[int], context: int) -> str | None:
        """Returns why the model cannot reply to this prompt, or None if it can."""
        if not tokens:
            return "the prompt is empty."
        if len(tokens) >= context:
            return (
                f"the prompt has {len(tokens)} tokens or more, and leaves no room to reply in a context of {context}. "
                "Shorten it, or use a model (or an SGLang --context-length) with a longer one."
            )
        history = TokenHistory.of(tokens)
        if history.lowest_id < IMAGE_TOKENS_BELOW:
            return "an image's tokens have been through an array, and so lost their image. Keep them in a list."
        if history.lowest_id < 0 or history.highest_id >= self.vocab_size:
            return f"the prompt has a token outside the model's vocabulary of {self.vocab_size}."
        return None

    def reply_text(self, tokens: list[int]) -> str:
        """Decodes a reply without its end token."""
        shown = tokens[:-1] if tokens[-1] in self.end_tokens else tokens
        return str(self.tokenizer.decode(shown, clean_up_tokenization_spaces=False))

    def tokenizer_json(self) -> str | None:
        """Returns the tokenizer in the format of the tokenizers library, or None if that library does not back it."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        return backend.to_str() if backend else None

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        """A hash of the vocabulary, the chat template and the image processor's settings.

        Run folders and adapters store it, so what it hashes must never change.
        """
        processor_settings = []
        for name in PROCESSOR_FILES:
            if self.images.is_supported and not self.has_text_only_class and (self.folder / name).exists():
                text = (self.folder / name).read_text("utf-8", "replace")
                processor_settings.append("".join(text.split()))
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        return _digest([vocabulary, self.tokenizer.chat_template, *processor_settings])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokenizer and the start of each tensor, which is equal however a model's copies are sharded.

        Run folders and adapters store it, so what it hashes must never change.
        """
        tensor_hashes = {name: _hash_prefix(tensor) for name, tensor in self.stored_tensors.items()}
        return _digest([sorted(tensor_hashes.items()), self.tokenizer_fingerprint])


def _load_tokenizer(folder: Path) -> Any:
    """Loads the tokenizer. A processor's chat template replaces the tokenizer's own."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    processor_template = folder / "chat_template.json"
    if processor_template.exists():
        tokenizer.chat_template = json.loads(processor_template.read_bytes())["chat_template"]
    return tokenizer


def read_generation_end_tokens(folder: Path) -> list[Any]:
    """Returns the generation config's end tokens. Its sampling defaults must never apply, so they are not read."""
    file = folder / "generation_config.json"
    if not file.exists():
        return []
    end_tokens = json.loads(file.read_bytes()).get("eos_token_id")
    return end_tokens if isinstance(end_tokens, list) else [end_tokens]


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _hash_prefix(tensor: StoredTensor) -> str:
    """Returns a hash of a tensor's first bytes."""
    with tensor.file.open("rb") as file:
        file.seek(tensor.start)
        prefix = file.read(min(tensor.end - tensor.start, _HASHED_BYTES_PER_TENSOR))
    return hashlib.sha256(prefix).hexdigest()


def resolve_model_name(model: str) -> str:
    """Returns the absolute path of a local model, and a name on the hub unchanged."""
    path = Path(model).expanduser()
    if path.is_dir() or str(model).startswith((".", "~")):
        return str(path.resolve())
    return str(model)
