"""The compiled layers' LoRA product, against the formula and finite differences."""

import torch

from asyncrl.training.fused_lora import lora_linear


def test_output_is_the_formulas_and_gradients_are_its_derivatives():
    torch.manual_seed(0)
    inputs, frozen, down, up = (torch.randn(shape, dtype=torch.float64) for shape in [(5, 4), (3, 4), (2, 4), (3, 2)])
    torch.testing.assert_close(lora_linear(inputs, frozen, down, up, 1.5), inputs @ (frozen + 1.5 * up @ down).T)
    arguments = (inputs.requires_grad_(), frozen, down.requires_grad_(), up.requires_grad_(), 1.5)
    assert torch.autograd.gradcheck(lora_linear, arguments)
