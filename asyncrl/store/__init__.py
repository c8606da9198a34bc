"""The run folder. The ledger is its source of truth: metrics.jsonl and adapter/ are rebuilt from it and a
checkpoint."""
