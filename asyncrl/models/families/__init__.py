"""One file for each model family, named for its `model_type`. models/family.py says what a file may hold."""
