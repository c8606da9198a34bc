"""The run folder. The ledger is the truth; metrics.jsonl and adapter/ are rebuilt from it and a checkpoint."""
