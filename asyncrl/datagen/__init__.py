"""Generates data for the stages with a policy and a judge or a critic: `feedback` and `constitutional`."""
