"""Trains a tiny model for one step through each real client, and counts the forks and the logprob gap.

    unshare --net --map-root-user sh -c 'ip link set lo up; python -m benchmarks.agents.real_clients VENV [NAME...]'

VENV has openai, anthropic, openai-agents, pydantic-ai-slim[openai,anthropic], langgraph, langchain-openai and
mini-swe-agent. The model writes calls and random bytes, and so text whose tokens a tokenizer would not choose.
"""

import asyncio
import json
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.agents import clients
from benchmarks.harness.runs import NEVER_TIES, Project, new_project
from benchmarks.harness.tiny import make_tokenizer, save_model

CLIENTS = ("openai_chat", "openai_responses", "anthropic", "agents_sdk", "pydantic_ai", "langgraph", "mini_swe_agent")
WAIT_CALLS = ('{"name":"wait","arguments":{"why":"é",  "seconds":1}}', '{ "arguments": {}, "name": "wait" }')
BASH_CALLS = tuple(f'{{"name":"bash","arguments":{{ "command":"echo {word}" }}}}' for word in ("a", "b", "c"))
CONFIG = """
model = "caller"
run_dir = "run"
dtype = "float32"
steps = 1
max_lag = 0
groups_per_step = {groups}
group_size = 2
lora.rank = 4
learner.listen = "tcp://127.0.0.1:*"
sampling.max_tokens = 64
sampling.max_turns = 12
[env.client]
kind = "agent"
reward = "reward.py:reward"
data = "train.jsonl"
shuffle = false
"""
QUIET = {
    "ANTHROPIC_OPEN_TELEMETRY": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "MSWEA_CONFIGURED": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


def save_caller(folder, calls, logit):
    """Saves a model in which one token spells each call. Those tokens have about this logit, and the others about 0."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"<tool_call>{call}</tool_call>" for call in calls])
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 16384, "initializer_range": 0.1}
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model(folder, "gpt2", **sizes))
    with torch.no_grad():  # The first hidden feature becomes a constant 1, which only the calls read.
        model.transformer.ln_f.weight[0] = 0
        model.transformer.ln_f.bias[0] = 1
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[-len(calls) :, 0] = logit
        model.lm_head.weight[tokenizer.eos_token_id, 0] = 4.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


async def train_one_step(project: Project, groups: int, *settings: str, calls=WAIT_CALLS, logit=3.5) -> dict:
    """Returns the step's metrics. `settings` name the agent."""
    save_caller(project.folder / "caller", calls, logit)
    project.config.write_text(CONFIG.format(groups=groups))
    project.write_code(NEVER_TIES)
    [line] = await project.train(*(f"env.client.{setting}" for setting in settings))
    return {name.removeprefix("env/client/").removeprefix("metrics/"): value for name, value in line.items()}


def main(venv: str, *names: str) -> None:
    variables = [f"variables.{name}={json.dumps(value)}" for name, value in QUIET.items()]
    for name in names or CLIENTS:
        command = [f"{venv}/bin/python", clients.__file__, name]
        groups = {"pydantic_ai": 6, "agents_sdk": 4}.get(name, 2)
        model = {}
        settings = []
        if name == "mini_swe_agent":  # It drops any reply that has no call, which is a true fork. It never streams.
            command = [f"{Path(venv)}/bin/mini", "--yolo", "--exit-immediately", "-m", "openai/any", "--task={prompt}"]
            model = {"calls": BASH_CALLS, "logit": 20}
            settings = ["sampling.max_tokens=2", "sampling.max_turns=4"]
        project = new_project(name)
        settings += [f"command={json.dumps(command)}", *variables]
        line = asyncio.run(train_one_step(project, groups, *settings, **model))
        shown = ("turns", "tool_calls", "sequences", "crashed", "refused_requests", "error", "logprob_gap")
        print(f"{name}: {2 * groups} episodes;", ", ".join(f"{key} {line[key]:.3g}" for key in shown), flush=True)
        for logs in (logs for rollout in project.rollouts() for logs in rollout["logs"] if "fork 1" in logs):
            print(f"  {logs['fork 1']}")


if __name__ == "__main__":
    main(*sys.argv[1:])
