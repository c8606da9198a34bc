"""Adds the gateway, a teacher and live control to a tiny project, so that a long trial covers them too."""

from asyncrl.cli.control import control_folder, make_command

ROWS_PER_AGENT_ROW = 8  # One row in this many goes to the agent.
AGENT = """
import aiohttp

async def agent(base_url, api_key, prompt):
    messages = [{"role": "user", "content": prompt}]
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}) as session:
        for _ in range(2):
            request = {"model": "any", "messages": messages}
            async with session.post(f"{base_url}/chat/completions", json=request) as response:
                reply = (await response.json())["choices"][0]["message"]
            messages += [reply, {"role": "user", "content": "Again."}]
    return reply["content"] or ""
"""
TABLES = f"""
[env.agent]
kind = "agent"
function = "agent.py:agent"
reward = "reward.py:reward"
data = "agent.jsonl"
shuffle = false
weight = {1 / (ROWS_PER_AGENT_ROW - 1)}
[teacher.base]
model = "base"
envs = ["agent"]
weight = 0.1
"""


def write_mixed_rows(project, rows):
    """Divides the rows between the project's own environment and an agent of two turns, which has a teacher."""
    (project.folder / "agent.py").write_text(AGENT)
    project.config.write_text(project.config.read_text() + TABLES)
    project.write_rows(rows[::ROWS_PER_AGENT_ROW], "agent.jsonl")
    project.write_rows([row for index, row in enumerate(rows) if index % ROWS_PER_AGENT_ROW])


async def set_learning_rate(project, rate, timeout=120):
    """Changes the learning rate of the run that is going on. Raises `UserError` unless the learner confirms it."""
    await control_folder(project.run, make_command(["set", f"optimizer.learning_rate={rate}"]), timeout)
