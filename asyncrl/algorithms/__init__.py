"""The maths of RL: advantages, training sequences, the KL penalty, policy losses and the update."""
