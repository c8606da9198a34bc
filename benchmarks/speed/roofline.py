"""Runs the trainer's own step for an 8B model on the meta device, and estimates an H100's share of its peak.

python -m benchmarks.speed.roofline
"""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import transformers

from asyncrl.algorithms.losses import LOSSES
from asyncrl.config.schema import Lora
from asyncrl.models import attention, compiler, flex_tree
from asyncrl.models.base import BaseModel
from asyncrl.models.fast_paths import FastPath
from asyncrl.models.files import ModelFiles
from asyncrl.training import budget, trainer
from asyncrl.training.fused_layers import add_fused_layers
from benchmarks.harness import roofline
from benchmarks.harness.groups import make_datum
from benchmarks.harness.tiny import make_tokenizer

META = torch.device("meta")
GPU_BYTES = 85 * 10**9
QWEN3_8B = transformers.Qwen3Config(
    hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8, vocab_size=151936
)
PROMPT_TOKENS = 300
REPLIES = {"4 replies of 1k": [1000] * 4, "1 reply of 8k": [8000], "4 replies of 8k": [8000] * 4, "1 of 32k": [32000]}


def load_empty(model, files, dtype):
    with META:
        return transformers.AutoModelForCausalLM.from_config(files.config, dtype=dtype)


def enable_without_trial(self) -> None:
    for path in (FastPath.FUSED_LOGPROBS, FastPath.FLEX_ATTENTION, FastPath.FUSED_LAYERS):
        self._base_model.fast_paths.try_out(path, lambda: True)
    add_fused_layers(self._base_model)


def stand_ins(is_compiled: bool) -> ExitStack:
    """Replaces what needs real numbers or a real GPU."""
    classify_tiles = flex_tree._classify_tiles
    visited_pairs = []

    def count_tiles(*arrays):
        is_partial, is_full = classify_tiles(*arrays)
        visited_pairs.append(int((is_partial | is_full).sum()) * flex_tree.TILE**2)
        return is_partial, is_full

    def attend(queries, keys, values, mask, scoring):
        return roofline.FlexKernel.apply(queries, keys, values, visited_pairs[-1])

    patches = ExitStack()
    for owner, name, value in [
        (ModelFiles, "fingerprint", ""),
        (BaseModel, "_load", load_empty),
        (BaseModel, "agree", lambda *_: True),
        (torch.Tensor, "tolist", lambda tensor: tensor.cpu().numpy().tolist()),
        (budget, "_usable_gpu_bytes", lambda device: GPU_BYTES),
        (trainer, "may_compile", lambda device: is_compiled),
        (trainer, "peak_flops", lambda device, dtype: roofline.PEAK_FLOPS),
        (trainer.Trainer, "_enable_compiled_kernels", enable_without_trial),
        (compiler, "_compile", roofline.compile_for_meter),
        (attention, "scaled_dot_product_attention", roofline.cuda_attention),
        (flex_tree, "_classify_tiles", count_tiles),
        (flex_tree, "_compiled_attend", attend),
    ]:
        patches.enter_context(mock.patch.object(owner, name, value))
    return patches


def estimate(files: ModelFiles, is_compiled: bool) -> None:
    with stand_ins(is_compiled):
        with roofline.Meter():
            empty_trainer = trainer.Trainer(files, Lora(rank=32), "bfloat16", META, 0)
        for parameter in empty_trainer.parameters.values():  # peft leaves a new adapter on the CPU here.
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(parameter.detach().to(META)))
        print(f"\n{'Compiled' if is_compiled else 'Not compiled'}, {empty_trainer._token_budget} tokens a pass:")
        for name, lengths in REPLIES.items():
            data = [make_datum([1] * PROMPT_TOKENS, [2 + index] * length) for index, length in enumerate(lengths)]
            with roofline.Meter() as meter:
                result = empty_trainer.forward_backward(data, LOSSES["cispo"], 1)
            assert not result.failed_fast_paths
            seconds = meter.seconds.total()
            shares = ", ".join(f"{kind} {part / seconds:.0%}" for kind, part in meter.seconds.most_common())
            print(
                f"{name}: {meter.kernels} kernels, {meter.waits} waits, {meter.moved_bytes / 1e9:.0f} GB moved, "
                f"{meter.peak_bytes / 1e9:.1f} GB of activations; an estimated "
                f"{result.seconds_at_peak / seconds:.0%} of the peak ({shares})",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        QWEN3_8B.save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        for is_compiled in (False, True):
            estimate(ModelFiles(str(Path(folder))), is_compiled)
