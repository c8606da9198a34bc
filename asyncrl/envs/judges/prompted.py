"""Language models as judges."""

from asyncrl.envs.aux_models.endpoint import Endpoint
from asyncrl.envs.aux_models.local import LocalModel
from asyncrl.envs.judges.judge import Judge
from asyncrl.envs.judges.prompts import RATINGS, JudgePrompt, parse_rating, parse_verdict, scale_rating
from asyncrl.types import Row


class LogprobJudge(Judge):
    """A local model that generates nothing. Its verdict is begun for it, and read from the next token's logprobs."""

    def __init__(self, model: LocalModel, prompt: JudgePrompt) -> None:
        self._model = model
        self._prompt = prompt

    async def score(self, completion: str, problem: Row) -> float:
        messages = self._prompt.for_rating(problem, completion, with_reasons=False)
        probs = await self._model.choice_probs(messages, [f"Score: {rating}" for rating in RATINGS])
        expected_rating = sum(rating * prob for rating, prob in zip(RATINGS, probs, strict=True))
        return scale_rating(expected_rating)

    async def _prefer(self, first: str, second: str, problem: Row) -> float:
        messages = self._prompt.for_comparison(problem, first, second, with_reasons=False)
        prob_first, _ = await self._model.choice_probs(messages, ["Verdict: A", "Verdict: B"])
        return prob_first


class EndpointJudge(Judge):
    """A model at an endpoint, which writes its reasons and ends with its verdict."""

    def __init__(self, endpoint: Endpoint, prompt: JudgePrompt) -> None:
        self._endpoint = endpoint
        self._prompt = prompt

    async def score(self, completion: str, problem: Row) -> float:
        messages = self._prompt.for_rating(problem, completion, with_reasons=True)
        return await self._endpoint.ask(messages, parse_rating)

    async def _prefer(self, first: str, second: str, problem: Row) -> float:
        messages = self._prompt.for_comparison(problem, first, second, with_reasons=True)
        return await self._endpoint.ask(messages, parse_verdict)
