"""A base model: its files (`files`), and the network that the learner and the embedded engine run (`network`)."""
