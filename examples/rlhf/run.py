"""SFT, a reward model, RL against it, and a win rate. Run it again to resume.

python examples/rlhf/run.py [key=value for every stage ...]
"""

import sys
from pathlib import Path

import complaints

import asyncrl

HERE, RUNS, SETTINGS = Path(__file__).parent, Path("runs/rlhf").absolute(), sys.argv[1:]


def stage(name: str, *settings: str) -> Path:
    run = asyncrl.start_run(HERE / f"{name}.toml", f"run_dir={RUNS / name}", *settings, *SETTINGS, stage=name)
    return run.result()


def merits(service: asyncrl.ServiceClient, run: Path) -> list[int]:
    """Of a sampled reply to each complaint about things that no stage has seen."""
    sampler, futures = service.create_sampling_client(model_path=str(run)), []
    renderer = asyncrl.get_renderer(tokenizer=sampler.get_tokenizer())
    for seed, (complaint, thing) in enumerate(complaints.complaints(complaints.UNSEEN_THINGS)):
        prompt = renderer.build_generation_prompt([{"role": "user", "content": complaint}])
        params = asyncrl.SamplingParams(max_tokens=20, stop=renderer.get_stop_sequences(), seed=seed)
        futures.append((thing, sampler.sample(prompt, 1, params)))
    replies = [(renderer.parse_response(each.result().sequences[0].tokens)[0]["content"], t) for t, each in futures]
    print(f"After {run.name}, about the {replies[0][1]}: {replies[0][0]!r}")
    return [complaints.merit(*each) for each in replies]


complaints.write_data(RUNS / "data")
sft = stage("sft", f"data={RUNS}/data/chats.jsonl")
reward = stage("reward-model", f"data={RUNS}/data/pairs.jsonl", f"adapter={sft}")
rl = stage("rl", f"env.help.data={RUNS}/data/prompts.jsonl", f"adapter={sft}", f"env.help.judge.classifier={reward}")

with asyncrl.ServiceClient() as service:
    leads = [after - before for before, after in zip(merits(service, sft), merits(service, rl), strict=True)]
wins, ties = sum(lead > 0 for lead in leads), leads.count(0)
print(f"Against the SFT model, by the rule behind the preferences: {wins} wins and {ties} ties in {len(leads)}.")
print(f"Win rate, with a tie as half: {(wins + ties / 2) / len(leads):.0%}")
