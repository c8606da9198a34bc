"""Tiny random vision-language models, and what transformers itself computes on them."""

import io
import json

import numpy as np
import peft
import safetensors.torch
import torch
import transformers
from PIL import Image

from tests import tiny

TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|image_pad|>"]
TOKENS += ["<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<start_of_image>", "<end_of_image>"]
TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]

# As many do, it loses a message that is not in parts.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}PLACE{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_QWEN_PLACE = "<|vision_start|><|image_pad|><|vision_end|>"
_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
_QWEN_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
_QWEN_TOWER |= {"patch_size": 4, "initializer_range": 0.2}
_QWEN_TEXT = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
_ROTATION = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10]}
_QWEN_TEXT |= {"rope_parameters": _ROTATION}
_QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 64, "max_pixels": 1024}
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_SQUARE = {"size": {"height": 16, "width": 16}, "do_center_crop": False}

FAMILIES = {  # what the template writes, and the settings of the model, its processor and its image processor
    "idefics3": ("<image>", {"scale_factor": 2}, {"image_seq_len": 4}, _TILES),
    "smolvlm": ("<image>", {"scale_factor": 2}, {"image_seq_len": 4}, _TILES),
    "llava": (
        "<image>",
        {"vision_feature_layer": -1},
        {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        _SQUARE | {"image_processor_type": "CLIPImageProcessor"},
    ),
    "qwen2_5_vl": (
        _QWEN_PLACE,
        {"text_config": _QWEN_TEXT, "vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}},
        {},
        _QWEN_PIXELS,
    ),
    "qwen3_vl": (
        _QWEN_PLACE,
        {
            "text_config": _QWEN_TEXT | {"head_dim": 64, "rope_parameters": _ROTATION | {"mrope_interleaved": True}},
            "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        },
        {},
        _QWEN_PIXELS,
    ),
    "gemma3": (
        "<start_of_image>",
        {"mm_tokens_per_image": 4, "text_config": {"head_dim": 8}},
        {"image_seq_length": 4},
        {"size": _SQUARE["size"]},
    ),
}


def save_seeing_model(folder, family="idefics3"):
    place, changes, processor, pixels = FAMILIES[family]
    tokenizer = tiny.make_tokenizer(None)
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image>"}
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    number = tokenizer.convert_tokens_to_ids
    text = tiny.SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": 2048, "initializer_range": 0.2}
    text |= {"bos_token_id": 0, "eos_token_id": tiny.END, "pad_token_id": tiny.END} | changes.get("text_config", {})
    settings = {"vision_config": dict(_TOWER), "image_token_id": number("<image>"), "initializer_range": 0.2}
    if place == _QWEN_PLACE:
        settings |= {f"{n}_token_id": number(f"<|{n}_pad|>") for n in ("image", "video")}
        settings |= {f"{n}_token_id": number(f"<|{n}|>") for n in ("vision_start", "vision_end")}
    settings = json.loads(json.dumps(settings | changes | {"text_config": text, "tie_word_embeddings": False}))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(family, **settings))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    files = {"processor_config": processor, "chat_template": {"chat_template": _TEMPLATE.replace("PLACE", place)}}
    kind = transformers.PROCESSOR_MAPPING[type(model.config)].__name__
    usual = {"processor_class": kind, "image_processor_type": kind.replace("Processor", "ImageProcessor")}
    files["preprocessor_config"] = usual | pixels
    if family == "gemma3":
        files["tokenizer_config"] = json.loads((folder / "tokenizer_config.json").read_text()) | named
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def picture(seed, size=(24, 16)):
    """A PNG file of noise."""
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    return saved(Image.fromarray(pixels))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def asking(*parts):
    """A user's message, in which bytes are images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


def reference(files, trainer=None):
    model = transformers.AutoModelForImageTextToText.from_pretrained(files.name, dtype=torch.float32)
    if trainer:
        known = peft.LoraConfig.__dataclass_fields__
        config = {key: value for key, value in json.loads(trainer.peft_config).items() if key in known}
        model = peft.get_peft_model(model, peft.LoraConfig(**config | {"inference_mode": False}))
        found = peft.set_peft_model_state_dict(model, safetensors.torch.load(trainer.snapshot().data))
        assert not found.unexpected_keys
        assert not [key for key in found.missing_keys if "lora_" in key]
    return model.eval()


def reference_inputs(files, messages):
    """The processor's, on the whole conversation at once."""
    text = files.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    images = [Image.open(io.BytesIO(part["image"])) for m in messages for part in m["content"] if "image" in part]
    return dict(files.images._processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt"))


def reference_logprobs(model, inputs, reply):
    inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
    start = inputs["input_ids"].shape[1]
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([reply])], 1)
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(reply)))
    return model(**inputs).logits[0, start - 1 : -1].log_softmax(1)[range(len(reply)), reply]
