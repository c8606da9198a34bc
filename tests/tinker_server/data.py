"""Data in the SDK's own types, and a few steps of training on them."""

import tinker

from asyncrl.weights.adapter import read_peft_folder

PROMPT = [5, 6, 7]
REPLY = [8, 9, 10]
ADAM = tinker.AdamParams(learning_rate=0.02)
SMOOTH_ADAM = tinker.AdamParams(learning_rate=0.02, eps=1e-3)  # With this eps, rounding cannot turn an update around.


def make_datum(reply=REPLY, **reply_inputs):
    """Returns a datum with the given loss inputs on its reply, by default weights of 1, and zeros on its prompt."""
    tokens = PROMPT + reply
    reply_inputs = reply_inputs or {"weights": [1.0] * len(reply)}
    inputs = {name: [0.0] * (len(PROMPT) - 1) + values for name, values in reply_inputs.items()}
    inputs = {name: tinker.TensorData(data=values, dtype="float32") for name, values in inputs.items()}
    inputs["target_tokens"] = tinker.TensorData(data=tokens[1:], dtype="int64")
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


def train(client, steps=1, reply=REPLY, adam=ADAM):
    """Sends every step before it waits for the first, and returns the losses."""
    futures = []
    for _ in range(steps):
        futures.append((client.forward_backward([make_datum(reply)], "cross_entropy"), client.optim_step(adam)))
    for _, step in futures:
        step.result()
    return [backward.result().metrics["loss:sum"] for backward, _ in futures]


def weights_of(client, server):
    return read_peft_folder(server.folder_of(client.save_weights_for_sampler("now").result().path))
