"""Language models as judges."""

from asyncrl.envs.judges import briefs
from asyncrl.envs.judges.briefs import Brief
from asyncrl.envs.judges.judge import Judge
from asyncrl.envs.others.endpoint import Endpoint
from asyncrl.envs.others.local import LocalModel
from asyncrl.types import Row


class LogprobJudge(Judge):
    """It writes nothing: the verdict is begun for it, and read from the probabilities of the next token."""

    def __init__(self, model: LocalModel, brief: Brief) -> None:
        self._model, self._brief = model, brief

    async def score(self, completion: str, problem: Row) -> float:
        brief = self._brief.rating(problem, completion, reasons=False)
        chances = await self._model.chances(brief, [f"Score: {rating}" for rating in briefs.RATINGS])
        return briefs.as_share(sum(rating * chance for rating, chance in zip(briefs.RATINGS, chances, strict=True)))

    async def _prefer(self, first: str, second: str, problem: Row) -> float:
        brief = self._brief.comparing(problem, first, second, reasons=False)
        return (await self._model.chances(brief, ["Verdict: A", "Verdict: B"]))[0]


class EndpointJudge(Judge):
    def __init__(self, endpoint: Endpoint, brief: Brief) -> None:
        self._endpoint, self._brief = endpoint, brief

    async def score(self, completion: str, problem: Row) -> float:
        brief = self._brief.rating(problem, completion, reasons=True)
        return await self._endpoint.ask(brief, briefs.read_rating)

    async def _prefer(self, first: str, second: str, problem: Row) -> float:
        brief = self._brief.comparing(problem, first, second, reasons=True)
        return await self._endpoint.ask(brief, briefs.read_verdict)
