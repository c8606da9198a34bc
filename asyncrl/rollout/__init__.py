"""The rollout worker, which turns leases into scored groups. It owns no state, and may join or leave at any moment.

Start with `worker`, which holds the loop, and `runner`, which plays one group.
"""
