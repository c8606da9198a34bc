"""Language models as judges."""

from asyncrl.envs.aux_models.endpoint import Endpoint
from asyncrl.envs.aux_models.local import LocalModel
from asyncrl.envs.judges import prompts
from asyncrl.envs.judges.judge import Judge
from asyncrl.envs.judges.prompts import JudgePrompt
from asyncrl.types import Row


class LogprobJudge(Judge):
    """It writes nothing: the verdict is begun for it, and read from the probabilities of the next token."""

    def __init__(self, model: LocalModel, brief: JudgePrompt) -> None:
        self._model, self._brief = model, brief

    async def score(self, completion: str, problem: Row) -> float:
        brief = self._brief.rating(problem, completion, reasons=False)
        chances = await self._model.chances(brief, [f"Score: {rating}" for rating in prompts.RATINGS])
        return prompts.as_share(sum(rating * chance for rating, chance in zip(prompts.RATINGS, chances, strict=True)))

    async def _prefer(self, first: str, second: str, problem: Row) -> float:
        brief = self._brief.comparing(problem, first, second, reasons=False)
        return (await self._model.chances(brief, ["Verdict: A", "Verdict: B"]))[0]


class EndpointJudge(Judge):
    def __init__(self, endpoint: Endpoint, brief: JudgePrompt) -> None:
        self._endpoint, self._brief = endpoint, brief

    async def score(self, completion: str, problem: Row) -> float:
        brief = self._brief.rating(problem, completion, reasons=True)
        return await self._endpoint.ask(brief, prompts.read_rating)

    async def _prefer(self, first: str, second: str, problem: Row) -> float:
        brief = self._brief.comparing(problem, first, second, reasons=True)
        return await self._endpoint.ask(brief, prompts.read_verdict)
