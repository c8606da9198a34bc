"""The graders of the built-in kinds: maths answers, labels, and code that is run against tests.

A change to what these accept changes the kinds' rewards, and needs a new version in kind_versions.py.
"""
