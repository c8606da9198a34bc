"""An adapter as bytes: the snapshot, the delta between two, and the PEFT folder."""
