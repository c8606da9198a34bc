"""Declares every Prometheus metric, without its `asyncrl_` prefix. docs/metrics.md is generated from this module."""

from asyncrl.monitoring.prometheus import TOKEN_BUCKETS, MetricSpec

_BY_ENV = ("env",)
_HEALTHY = MetricSpec("gauge", "1 while /healthz passes.")

LEARNER = {
    "healthy": _HEALTHY,
    "paused": MetricSpec("gauge", "1 while the run is paused, by an operator or by its guard.", ("by",)),
    "env_down": MetricSpec("gauge", "1 while an environment fails even on rows that have worked.", _BY_ENV),
    "open_evaluations": MetricSpec("gauge", "Evaluations that have begun and not ended."),
    "step": MetricSpec("gauge", "The last step taken."),
    "planned_steps": MetricSpec("gauge", "The step at which the run ends, if it has one."),
    "step_seconds": MetricSpec("gauge", "The mean time of the last 20 steps."),
    "last_step_timestamp_seconds": MetricSpec("gauge", "When the last step ended, or else the learner started."),
    "reward": MetricSpec("gauge", "Mean reward, in the last step that had the environment.", _BY_ENV),
    "env_metric": MetricSpec("gauge", "An environment's own metrics, likewise: the first 200.", ("env", "name")),
    "eval_reward": MetricSpec("gauge", "Mean reward in the last evaluation.", _BY_ENV),
    "eval_reward_error": MetricSpec("gauge", "The standard error of `eval_reward`.", _BY_ENV),
    "eval_loss": MetricSpec("gauge", "The loss in a stage's last evaluation."),
    "eval_accuracy": MetricSpec("gauge", "The accuracy there, for DPO and reward models."),
    "eval_step": MetricSpec("gauge", "The step whose weights that evaluation measured."),
    "loss": MetricSpec("gauge", "The last step's loss."),
    "entropy": MetricSpec("gauge", "Mean entropy of a trained token, in nats."),
    "kl": MetricSpec("gauge", "KL from the starting policy, in nats a token. It needs loss.kl_coef."),
    "teacher_kl": MetricSpec("gauge", "KL from the policy to its teachers, in nats a token."),
    "masked_ratio": MetricSpec("gauge", "The share of trained tokens that the trust region masked."),
    "sampler_kl": MetricSpec("gauge", "KL from the weights that sampled to those that are trained, in nats a token."),
    "clip_ratio": MetricSpec("gauge", "The share of trained tokens that the loss clipped."),
    "effective_sample_ratio": MetricSpec(
        "gauge", "The importance weights' effective sample size, as a share of the tokens."
    ),
    "gradient_norm": MetricSpec("gauge", "The gradient's norm before clipping."),
    "learning_rate": MetricSpec("gauge", "The last step's learning rate."),
    "lag_steps": MetricSpec("gauge", "Mean steps between sampling a token and training on it."),
    "logprob_gap": MetricSpec("gauge", "How far sampler and learner last disagreed, in nats a token."),
    "logprob_gap_limit": MetricSpec("gauge", "The gap at which a worker is refused."),
    "route_mismatch_ratio": MetricSpec(
        "gauge", "The share of replayed choices of experts in which the learner's own choice differed."
    ),
    "groups_total": MetricSpec("counter", "Problems that are done, by what became of them.", ("env", "fate")),
    "setbacks_total": MetricSpec(
        "counter", "Attempts that came to nothing: error, stale, lost or outage.", ("env", "kind")
    ),
    "reply_tokens": MetricSpec(
        "histogram", "Lengths of the steps' replies. The sum's rate is tokens a second.", _BY_ENV, TOKEN_BUCKETS
    ),
    "truncated_replies_total": MetricSpec("counter", "Those of the replies that were cut.", _BY_ENV),
    "computed_tokens_total": MetricSpec("counter", "Tokens in the learner's passes, after packing."),
    "learner_tokens_per_second": MetricSpec("gauge", "Those tokens a second, during the last step's passes."),
    "mfu_ratio": MetricSpec("gauge", "The share of the GPUs' peak that those passes reached, if the peak is known."),
    "failed_fast_paths": MetricSpec("gauge", "The trainer's fast paths that have failed. Its log names them."),
    "skipped_updates_total": MetricSpec("counter", "Updates that were left out because they were not finite."),
    "groups_in_flight": MetricSpec("gauge", "Problems that are unleased, leased, queued or training.", ("state",)),
    "groups_in_flight_limit": MetricSpec("gauge", "How many max_lag allows."),
    "learner_wait_seconds_total": MetricSpec("counter", "Time in which the learner waited for groups."),
    "bottleneck": MetricSpec("gauge", "1 for what holds the run back: workers, learner, data or max_lag.", ("cause",)),
    "workers": MetricSpec("gauge", "Workers that are ready, or starting.", ("state",)),
    "workers_wanted": MetricSpec("gauge", "How many workers the run could use: the signal to scale on."),
    "refused_workers_total": MetricSpec("counter", "Workers that were evicted because their samples were wrong."),
    "rejected_messages_total": MetricSpec(
        "counter", "Messages that were malformed, or for a lease that was not given."
    ),
    "weights_encode_seconds": MetricSpec("histogram", "Time to make a delta or a snapshot."),
    "weights_sent_bytes_total": MetricSpec("counter", "Deltas and snapshots sent to workers."),
    "checkpoint_step": MetricSpec("gauge", "The step of the newest checkpoint."),
    "checkpoint_timestamp_seconds": MetricSpec("gauge", "When it was written, or else the learner started."),
}

GAUGE_BY_STEP_FIELD = {
    "step": "step",
    "grad_norm": "gradient_norm",
    "clip_share": "clip_ratio",
    "lag": "lag_steps",
    "effective_samples": "effective_sample_ratio",
    "loss": "loss",
    "entropy": "entropy",
    "kl": "kl",
    "teacher_kl": "teacher_kl",
    "masked_share": "masked_ratio",
    "sampler_kl": "sampler_kl",
    "learning_rate": "learning_rate",
    "logprob_gap": "logprob_gap",
    "route_mismatch": "route_mismatch_ratio",
    "learner_tokens_per_second": "learner_tokens_per_second",
    "mfu": "mfu_ratio",
    "failed_fast_paths": "failed_fast_paths",
}
"""Maps a field of a step's line in metrics.jsonl to the learner's gauge that shows it."""

WORKER = {
    "healthy": _HEALTHY,
    "worker_version": MetricSpec("gauge", "The newest version of the weights that it has."),
    "worker_groups": MetricSpec("gauge", "Problems that it holds."),
    "worker_idle_seconds_total": MetricSpec("counter", "Time in which its engine had nothing to sample."),
    "worker_full_seconds_total": MetricSpec("counter", "Time in which it could not have done more."),
    "worker_sampled_tokens_total": MetricSpec("counter", "Tokens sampled, for evaluations and judges too."),
    "engine_requests": MetricSpec("gauge", "Replies that are being sampled, or wait to be."),
    "engine_request_seconds": MetricSpec("histogram", "Time for one reply, its wait included."),
    "engine_errors_total": MetricSpec("counter", "Calls to the engine that failed, also those that were made again."),
    "engine_failed_fast_paths": MetricSpec("gauge", "The engine's fast paths that have failed. Its log names them."),
    "grading_seconds": MetricSpec("histogram", "Time from a group's last reply until it was scored.", _BY_ENV),
    "grading_errors_total": MetricSpec(
        "counter", "Attempts that failed or timed out, in the environment or its grader.", _BY_ENV
    ),
    "weights_update_seconds": MetricSpec("histogram", "Time to fetch a version and load it into the engine."),
    "weights_received_bytes_total": MetricSpec("counter", "Deltas and snapshots received."),
    "weights_relay_errors_total": MetricSpec(
        "counter", "Downloads from `rollout.weights_url` that failed or were wrong."
    ),
}

TINKER_SERVER = {
    "healthy": _HEALTHY,
    "tinker_sessions": MetricSpec("gauge", "Sessions that are open."),
    "tinker_training_clients": MetricSpec("gauge", "Training clients, each of which holds an adapter."),
    "tinker_loaded_samplers": MetricSpec("gauge", "Sets of weights that are loaded for sampling."),
    "tinker_queued_requests": MetricSpec("gauge", "Training clients' requests that have not begun."),
    "tinker_sequences": MetricSpec("gauge", "Replies that are being sampled, or wait to be."),
    "tinker_requests_total": MetricSpec(
        "counter", "Requests that have ended: done, refused, cancelled or failed.", ("kind", "outcome")
    ),
    "tinker_request_seconds": MetricSpec("histogram", "Time for one request, its wait included.", ("kind",)),
    "tinker_refusals_total": MetricSpec("counter", "Requests that were not admitted, by HTTP status.", ("status",)),
    "tinker_tokens_total": MetricSpec("counter", "Tokens that were trained, scored or sampled.", ("use",)),
}
