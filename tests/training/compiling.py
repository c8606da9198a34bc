"""Lets a CPU run the trainer's compiled kernels, which are otherwise only for a GPU."""

import torch
from torch.nn.attention import flex_attention

from asyncrl.models import compiler
from asyncrl.training import trainer


def compile_on_the_cpu(monkeypatch, backend):
    """Makes the next trainer compile. FlexAttention has a backward pass on a CPU only in its unfused form."""

    def compile_with_backend(function):
        is_attention = getattr(function, "__name__", "") == "_attend"
        return torch.compile(function, dynamic=True, backend="eager" if is_attention else backend)

    torch._dynamo.reset()
    monkeypatch.setattr(trainer, "may_compile", lambda device: True)
    monkeypatch.setattr(compiler, "_compile", compile_with_backend)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *arguments: None)
