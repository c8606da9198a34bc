"""Training on data that is there already: SFT, reward models, DPO and offline RL.

They differ only in their `Plan`. The trainer, the run folder and what is shown are the learner's own.
"""
