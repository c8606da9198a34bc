"""Tiny random models, and what transformers and peft themselves compute on them."""

import peft
import safetensors.torch
import tokenizers
import torch
import transformers

from asyncrl.config.schema import Lora
from asyncrl.training.trainer import Trainer

CPU = torch.device("cpu")
DEVICES = {"cpu": CPU, "cuda": torch.device("cuda", 0)} if torch.cuda.is_available() else {"cpu": CPU}
LORA = Lora(rank=4, alpha=8)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END = 1  # the id of <|im_end|>, which is also the padding

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
ARCHITECTURES = {
    "llama": dict(SIZES, model_type="llama", attention_dropout=0.1),
    "qwen3": dict(SIZES, model_type="qwen3", head_dim=16),
    "gpt2": {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4},  # with dropout 0.1
    "sliding": dict(SIZES, model_type="mistral", sliding_window=5),
    "softcapped": dict(SIZES, model_type="gemma2", head_dim=8, sliding_window=5, final_logit_softcapping=2.0),
    "recurrent": dict(SIZES, model_type="lfm2", layer_types=["conv", "full_attention"]),
}


def make_tokenizer(template=CHATML):
    """Returns a byte-level tokenizer with two merges, so that "ab" can also be spelt "a", "b"."""
    special = ["<|im_start|>", "<|im_end|>"]
    pieces = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "er"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b"), ("e", "r")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template
    )


def save_model(folder, architecture="llama", seed=0, **changes):
    """Saves a random language model and its tokenizer, and returns the folder. `changes` override its config."""
    tokenizer = make_tokenizer()
    settings = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 256,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": END,
        "pad_token_id": END,
        "tie_word_embeddings": False,
        **ARCHITECTURES[architecture],
        **changes,
    }
    config = transformers.AutoConfig.for_model(**settings)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.update(do_sample=True, top_k=1)  # An engine must ignore this.
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_classifier(folder, labels=("NEGATIVE", "POSITIVE"), template=None):
    """Saves a random classifier, and returns the folder.

    It is a decoder whose pad token is its end token, so it is easy to read its score at the wrong position.
    """
    tokenizer = make_tokenizer(template)
    config = transformers.AutoConfig.for_model(
        vocab_size=len(tokenizer),
        max_position_embeddings=64,
        initializer_range=0.2,
        pad_token_id=END,
        id2label=dict(enumerate(labels)),
        **ARCHITECTURES["llama"],
    )
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_trainer(files, seed=0, spread=0.05, device=CPU, dtype="float32", lora=LORA, **options):
    """Returns a trainer with a random adapter. A fresh adapter is zero, which would hide faults."""
    trainer = Trainer(files, lora, dtype, device, 0, **options)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in trainer.parameters.items():
        if "lora_B" in name:
            parameter.data.copy_(spread * torch.randn(parameter.shape, generator=generator))
    return trainer


def reference_model(files, adapter=None, lora=LORA):
    """Returns the model as transformers loads it, with the adapter applied by peft."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        files.name, attn_implementation="eager", dtype=torch.float32
    )
    if adapter is not None:
        tensors = safetensors.torch.load(adapter.data)
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=sorted({name.split(".")[-3] for name in tensors}),
            fan_in_fan_out=files.config.model_type == "gpt2",
        )
        model = peft.get_peft_model(model, config)
        assert not peft.set_peft_model_state_dict(model, tensors).unexpected_keys
    return model.eval()


def reference_logprobs(model, prompt, reply, temperature=1.0):
    """Returns the logprob of each token of the reply, from one plain forward pass."""
    tokens = torch.tensor([[*prompt, *reply]])
    logits = model(input_ids=tokens).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits / temperature, -1)[range(len(reply)), list(reply)]


def save_tool_calling_model(folder, bias=100):
    """Saves a model that calls the tool `wait`: one token spells the whole call, and a bias points at that token."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(['<tool_call>{"name": "wait"}</tool_call>'])
    save_model(folder, "gpt2", vocab_size=len(tokenizer), max_position_embeddings=512)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model.transformer.ln_f.bias.copy_(bias * model.lm_head.weight[-1])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
