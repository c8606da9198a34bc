"""Training on existing data: SFT, reward models, DPO and offline RL.

The stages differ only in their `Plan`. They share the trainer, the run folder and the monitoring with online RL.
"""
