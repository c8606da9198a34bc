"""Runs SFT, trains a reward model, runs RL against it, and measures a win rate. Run it again to resume.

python examples/rlhf/run.py [key=value for every stage ...]
"""

import sys
from pathlib import Path

import complaints

import asyncrl

HERE = Path(__file__).parent
RUNS = Path("runs/rlhf").absolute()
SETTINGS = sys.argv[1:]


def stage(name: str, *settings: str) -> Path:
    """Runs one stage to its end, and returns its run folder."""
    run = asyncrl.start_run(HERE / f"{name}.toml", f"run_dir={RUNS / name}", *settings, *SETTINGS, stage=name)
    return run.result()


def merits(service: asyncrl.ServiceClient, run: Path) -> list[int]:
    """Samples a reply to each complaint about things that no stage has seen, and returns the replies' merits."""
    sampler = service.create_sampling_client(model_path=str(run))
    renderer = asyncrl.get_renderer(tokenizer=sampler.get_tokenizer())
    futures = []
    for seed, (complaint, thing) in enumerate(complaints.complaints(complaints.UNSEEN_THINGS)):
        prompt = renderer.build_generation_prompt([{"role": "user", "content": complaint}])
        params = asyncrl.SamplingParams(max_tokens=20, stop=renderer.get_stop_sequences(), seed=seed)
        futures.append((thing, sampler.sample(prompt, 1, params)))

    replies = []
    for thing, future in futures:
        message, _ = renderer.parse_response(future.result().sequences[0].tokens)
        replies.append((thing, message["content"]))
    first_thing, first_reply = replies[0]
    print(f"After {run.name}, about the {first_thing}: {first_reply!r}")
    return [complaints.eval_score(reply, thing) for thing, reply in replies]


complaints.write_data(RUNS / "data")
sft = stage("sft", f"data={RUNS}/data/chats.jsonl")
reward = stage("reward-model", f"data={RUNS}/data/pairs.jsonl", f"adapter={sft}")
rl = stage("rl", f"env.help.data={RUNS}/data/prompts.jsonl", f"adapter={sft}", f"env.help.judge.classifier={reward}")

with asyncrl.ServiceClient() as service:
    sft_merits = merits(service, sft)
    rl_merits = merits(service, rl)
leads = [after - before for before, after in zip(sft_merits, rl_merits, strict=True)]
wins = sum(1 for lead in leads if lead > 0)
ties = leads.count(0)
print(f"Against the SFT model, by the rule behind the preferences: {wins} wins and {ties} ties in {len(leads)}.")
print(f"Win rate, with a tie as half: {(wins + ties / 2) / len(leads):.0%}")
