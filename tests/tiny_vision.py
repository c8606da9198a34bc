"""Tiny random vision-language models, and what transformers itself computes on them."""

import copy
import io
import json
from dataclasses import dataclass

import numpy as np
import peft
import safetensors.torch
import torch
import transformers
from PIL import Image

from benchmarks.harness import tiny
from benchmarks.harness.families import TEXT_CONFIGS

TOKENS = [
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
    "<|image_pad|>",
    "<|video_pad|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<start_of_image>",
    "<end_of_image>",
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]

# Like many real templates, it drops a message whose content is not a list of parts.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
    "initializer_range": 0.2,
}
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_SQUARE = {"height": 16, "width": 16}

_QWEN_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_QWEN_VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 128,
    "patch_size": 4,
    "initializer_range": 0.2,
}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10]}
_QWEN_TEXT = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.1,
    "rope_parameters": _QWEN_ROPE,
}
_QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 64, "max_pixels": 1024}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image>"}


@dataclass(frozen=True)
class Family:
    """What the chat template writes for an image, and the settings that differ from the common ones."""

    placeholder: str
    model: dict
    processor: dict
    image_processor: dict


FAMILIES = {
    "idefics3": Family("<image>", {"scale_factor": 2}, {"image_seq_len": 4}, _TILES),
    "smolvlm": Family("<image>", {"scale_factor": 2}, {"image_seq_len": 4}, _TILES),
    "llava": Family(
        "<image>",
        {"vision_feature_layer": -1},
        {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        {"size": _SQUARE, "do_center_crop": False, "image_processor_type": "CLIPImageProcessor"},
    ),
    "qwen2_5_vl": Family(
        _QWEN_PLACEHOLDER,
        {"text_config": _QWEN_TEXT, "vision_config": _QWEN_VISION | {"window_size": 16, "fullatt_block_indexes": [1]}},
        {},
        _QWEN_PIXELS,
    ),
    "qwen3_vl": Family(
        _QWEN_PLACEHOLDER,
        {
            "text_config": _QWEN_TEXT | {"head_dim": 64, "rope_parameters": _QWEN_ROPE | {"mrope_interleaved": True}},
            "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        },
        {},
        _QWEN_PIXELS,
    ),
    "qwen3_5": Family(
        _QWEN_PLACEHOLDER,
        {
            "text_config": TEXT_CONFIGS["qwen3_5"] | {"hidden_size": 128, "initializer_range": 0.1},
            "vision_config": _QWEN_VISION | {"num_position_embeddings": 16},
        },
        {},
        _QWEN_PIXELS,
    ),
    "gemma3": Family(
        "<start_of_image>",
        {"mm_tokens_per_image": 4, "text_config": {"head_dim": 8}},
        {"image_seq_length": 4},
        {"size": _SQUARE},
    ),
}


def save_vision_model(folder, family="idefics3"):
    """Saves a random vision-language model with its tokenizer and processor, and returns the folder."""
    tokenizer = tiny.make_tokenizer(None)
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(_model_config(family, tokenizer))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    settings = FAMILIES[family]
    processor_class = transformers.PROCESSOR_MAPPING[type(model.config)].__name__
    files = {
        "processor_config.json": settings.processor,
        "chat_template.json": {"chat_template": _TEMPLATE.replace("PLACEHOLDER", settings.placeholder)},
        "preprocessor_config.json": {
            "processor_class": processor_class,
            "image_processor_type": processor_class.replace("Processor", "ImageProcessor"),
            **settings.image_processor,
        },
    }
    if family == "gemma3":
        files["tokenizer_config.json"] = json.loads((folder / "tokenizer_config.json").read_text()) | _GEMMA_TOKENS
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _model_config(family, tokenizer):
    changes = FAMILIES[family].model
    text_config = {
        **tiny.SIZES,
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 2048,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": tiny.END,
        "pad_token_id": tiny.END,
        **changes.get("text_config", {}),
    }
    is_qwen = FAMILIES[family].placeholder == _QWEN_PLACEHOLDER
    special_tokens = _QWEN_TOKENS if is_qwen else {"image_token_id": "<image>"}
    settings = {
        "vision_config": _VISION,
        "initializer_range": 0.2,
        "tie_word_embeddings": False,
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in special_tokens.items()},
        **changes,
        "text_config": text_config,
    }
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))  # A config changes what it is given.


def noise_image(seed, size=(24, 16)):
    """Returns the bytes of a PNG file of noise."""
    width, height = size
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return image_bytes(Image.fromarray(pixels))


def image_bytes(image, format="PNG", **options):
    """Returns the bytes of an image's file."""
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def user_message(*parts):
    """Returns a user's message. A part is text if it is a string, and an image if it is bytes."""
    content = []
    for part in parts:
        kind = "text" if isinstance(part, str) else "image"
        content.append({"type": kind, kind: part})
    return {"role": "user", "content": content}


def reference(files, trainer=None):
    """Returns the model as transformers loads it, with the trainer's adapter applied by peft."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(files.name, dtype=torch.float32)
    if trainer:
        known = peft.LoraConfig.__dataclass_fields__
        config = {key: value for key, value in json.loads(trainer.peft_config).items() if key in known}
        config["inference_mode"] = False
        model = peft.get_peft_model(model, peft.LoraConfig(**config))
        loaded = peft.set_peft_model_state_dict(model, safetensors.torch.load(trainer.snapshot().data))
        assert not loaded.unexpected_keys
        assert not [key for key in loaded.missing_keys if "lora_" in key]
    return model.eval()


def reference_inputs(files, messages):
    """Returns what the model's own processor makes of the whole conversation at once."""
    text = files.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    parts = [part for message in messages for part in message["content"]]
    images = [Image.open(io.BytesIO(part["image"])) for part in parts if "image" in part]
    return dict(files.images._processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt"))


def reference_logprobs(model, inputs, reply):
    """Returns the logprob of each token of a reply to the processor's `inputs`."""
    inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
    prompt_length = inputs["input_ids"].shape[1]
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([reply])], 1)
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(reply)))
    logits = model(**inputs).logits[0, prompt_length - 1 : -1]
    return logits.log_softmax(1)[range(len(reply)), reply]
