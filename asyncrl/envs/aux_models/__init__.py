"""Models other than the policy, which judge it or play against it. None of their tokens is trained on."""
