"""Gradients and updates for a LoRA adapter. This package knows nothing of leases, rewards or runs.

A suffix on a name gives its shape:

    D  the data of a call, one entry for each datum     N  scored tokens, end to end
    B  rows of a microbatch                             R  distinct rows of logits
    T  tokens of a row, or nodes of a prefix tree       H  the hidden size
    S  sequences of a microbatch                        V  the vocabulary
    C  pairwise comparisons                             A  a reward model's attributes
    Q  nodes that attend (queries)                      K  nodes that are attended to (keys)
"""
