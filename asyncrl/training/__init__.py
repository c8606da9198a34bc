"""Gradients and updates for a LoRA adapter. It knows nothing of leases, rewards or runs."""
