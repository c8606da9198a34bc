"""Serves Tinker's HTTP API on the backend of `asyncrl.client`. See docs/tinker.md.

- service.py starts and stops the server. app.py checks the key, and turns errors into statuses.
- The routes are in training_routes.py, sampling_routes.py, checkpoint_routes.py and session_routes.py. They read JSON
  with messages.py and protobuf with protobuf.py, which is the only module that imports the SDK.
- sessions.py holds what is alive: a training_run.py for each training client, and the samplers.py.
- Work is answered with an id, by which the client then polls results.py.
- checkpoints.py holds all that outlives the server.
"""
