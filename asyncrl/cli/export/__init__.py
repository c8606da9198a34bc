"""The work of `asyncrl export`: the weights, and the model card that goes with them."""
