"""The service that owns an RL run: it leases out problems, trains on the groups that come back, and publishes weights.

Start reading at `loop`. All state lives on one event loop. The trainer, the ledger and whatever decodes data run in
threads, so that heartbeats are always answered.
"""
