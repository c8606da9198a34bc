"""Everything on a GPU, with random weights and no download: the CUDA tests, the whole loop, and the learner's speed.

python -m benchmarks.gpu [1b|8b|tiny] [PEAK_TFLOPS]

`tiny` runs anywhere. The peak is an H100 SXM's in dense bfloat16 unless it is given.
"""

import gc
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

from asyncrl.algorithms.losses import LOSSES
from asyncrl.config.schema import Lora, Optimizer
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import ModelLayout
from asyncrl.training.trainer import Trainer
from asyncrl.types import Datum
from tests.groups import make_datum
from tests.runs import Project
from tests.tiny import END, make_tokenizer

ROOT, LORA = Path(__file__).parent.parent, Lora(rank=32)
SHAPES = {  # width, MLP width, layers, heads, shared heads, vocabulary: Llama 3.2 1B and Llama 3.1 8B
    "1b": (2048, 8192, 16, 32, 8, 128_256),
    "8b": (4096, 14336, 32, 32, 8, 128_256),
    "tiny": (32, 64, 2, 4, 2, 300),
}
WORKLOADS = {"long prompt": (1000, [200] * 8), "long replies": (300, list(range(1000, 8001, 1000)))}
Step = Callable[[list[Datum]], np.ndarray]
"""Gives the logprobs of the replies."""
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DTYPE = "bfloat16" if DEVICE.type == "cuda" else "float32"


def save_model(folder: Path, shape: str) -> None:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    sizes = dict(zip(names.split(), SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(
        **sizes, max_position_embeddings=16384, bos_token_id=0, eos_token_id=END, tie_word_embeddings=shape == "1b"
    )
    with DEVICE:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def whole_loop(folder: Path) -> None:
    project = Project(folder, folder / "model")
    project.write_code("import random\ndef reward(completion):\n    return random.random()")
    settings = "sampling.max_tokens=32", "optimizer.learning_rate=1e-5", "max_lag=0", "rollout.engine=torch"
    subprocess.run([sys.executable, "-m", "asyncrl", "train", project.config, *settings], check=True, cwd=ROOT)
    lines = project.metrics()
    assert [line["trained"] for line in lines] == [2, 2, 2]
    print(f"The whole loop took 3 steps, with a logprob gap of at most {max(x['logprob_gap'] for x in lines):.2g}.")


def ours(files: ModelFiles) -> Step:
    trainer = Trainer(files, LORA, DTYPE, DEVICE, 0)

    def step(data: list[Datum]) -> np.ndarray:
        logprobs_D = trainer.forward_backward(data, LOSSES["cispo"], 1).logprobs_D
        trainer.optim_step(Optimizer(), 0.0)
        return np.concatenate([p[datum.loss_fn_inputs["mask"] > 0] for p, datum in zip(logprobs_D, data, strict=True)])

    return step


def plain(files: ModelFiles, rows: int, recomputes: bool) -> Step:
    """So many rows a pass, padded to the longest among them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(files.name, dtype=getattr(torch, DTYPE)).to(DEVICE)
    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=LORA.rank, target_modules="all-linear")).train()
    adam = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.0, fused=True)

    def padded(columns: list) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(np.asarray(c)) for c in columns], True).to(DEVICE)

    def step(data: list[Datum]) -> np.ndarray:
        found = []
        for part in (data[start : start + rows] for start in range(0, len(data), rows)):
            tokens = padded([datum.model_input.to_ints() for datum in part])
            inputs = {name: padded([d.loss_fn_inputs[name] for d in part]) for name in part[0].loss_fn_inputs}
            first = int(inputs["mask"].argmax(1).min())
            inputs = {name: values[:, first:] for name, values in inputs.items()}
            logits = model(input_ids=tokens, use_cache=False, logits_to_keep=tokens.shape[1] - first).logits
            p = logits.float().log_softmax(2).gather(2, inputs["target_tokens"][..., None])[..., 0]
            (-((p.detach() - inputs["logprobs"]).exp().clamp(0, 4) * p * inputs["advantages"]).sum()).backward()
            found.append(p.detach()[inputs["mask"] > 0])
        adam.step()
        adam.zero_grad()
        return torch.cat(found).cpu().numpy()

    return step


def timed(make: Callable[[], Step], data: list[Datum], warm_up: list[Datum]) -> tuple[float, float, np.ndarray] | None:
    """Seconds, peak gigabytes and logprobs. None if it does not fit."""
    gc.collect()
    if is_cuda := DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        (step := make())(warm_up)
        began, logprobs = time.monotonic(), step(data)
    except torch.OutOfMemoryError:
        return None
    if is_cuda:
        torch.cuda.synchronize()
    return time.monotonic() - began, torch.cuda.max_memory_allocated() / 1e9 if is_cuda else np.nan, logprobs


def operations(files: ModelFiles, prompt: int, replies: list[int]) -> float:
    """The least that the step needs: the prompt once, no gradient for the base weights, and nothing computed twice."""
    config, matrices = files.config, sum(a * b for a, b in ModelLayout(files).linear.values())
    pairs = prompt**2 / 2 + sum(n * (prompt + n / 2) for n in replies)
    attention = 12 * config.num_hidden_layers * config.hidden_size * pairs
    return (
        4 * matrices * (prompt + sum(replies)) + 4 * config.vocab_size * config.hidden_size * sum(replies) + attention
    )


def compare(files: ModelFiles, name: str, prompt: int, replies: list[int], peak: float) -> None:
    chance = np.random.default_rng(0)
    opening = chance.integers(2, files.vocab_size, prompt)
    data = [make_datum(opening, chance.integers(2, files.vocab_size, length)) for length in replies]
    for datum in data:  # so that the ratio is near 1
        datum.loss_fn_inputs["logprobs"][:] *= np.log(files.vocab_size) / 6
    warm_up = [make_datum(opening[3:], [5] * (length - 3)) for length in replies]  # of other shapes, as in a run
    ways = ((rows, recomputes) for rows in (8, 4, 2, 1) for recomputes in (False, True))
    tried = ((way, timed(partial(plain, files, *way), data, warm_up)) for way in ways)
    way, theirs = next((each for each in tried if each[1]), (None, None))
    assert theirs, "the plain step does not fit this GPU"
    results = {f"transformers and peft, {way[0]} rows a pass{', checkpointed' * way[1]}": theirs}
    results["asyncrl"] = own = timed(partial(ours, files), data, warm_up)
    assert own, "the learner does not fit this GPU"
    gap = np.abs(own[2] - theirs[2]).mean() / theirs[2].std()
    assert gap < (1e-3 if DTYPE == "float32" else 0.2), f"the logprobs differ by {gap:.2g} of their spread"
    for who, (seconds, gigabytes, _) in results.items():
        figures = {"workload": name, "trainer": who, "tokens_per_second": round(sum(replies) / seconds)}
        share = operations(files, prompt, replies) / seconds / peak
        on_gpu = {"peak_gb": round(gigabytes, 1), "share_of_peak": round(share, 3)} if DEVICE.type == "cuda" else {}
        print(json.dumps(figures | on_gpu | {"speed": round(theirs[0] / seconds, 2)}), flush=True)


if __name__ == "__main__":
    shape, peak = (sys.argv[1:] or ["1b"])[0], float((sys.argv[2:] or [989])[0]) * 1e12
    if DEVICE.type == "cuda":
        tests = [sys.executable, "-m", "pytest", "-q", "tests/training", "tests/engines/test_embedded.py", "-k", "cuda"]
        subprocess.run(tests, cwd=ROOT, check=True)
    elif shape != "tiny":
        sys.exit("torch sees no GPU. Only `tiny` runs without one.")
    with tempfile.TemporaryDirectory() as scratch:
        save_model(Path(scratch, "model"), shape)
        torch.cuda.empty_cache()
        whole_loop(Path(scratch))
        for name, (prompt, replies) in WORKLOADS.items():
            scale = 8 if shape == "tiny" else 1
            compare(ModelFiles(f"{scratch}/model"), name, prompt // scale, [n // scale for n in replies], peak)
