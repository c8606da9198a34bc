"""What RL and the stages share: starting, resuming, checkpointing and monitoring a training run."""
