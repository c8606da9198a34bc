"""A LoRA adapter as bytes: a snapshot of it, the delta between two versions, and its PEFT folder."""
