"""What only the learner can check of a result. The message's own form was checked when it was decoded."""

import hmac

from asyncrl.models.files import ModelFiles
from asyncrl.protocol.group import Group
from asyncrl.runtime.errors import ProblemError
from asyncrl.store.ledger import Ledger
from asyncrl.types import Problem


class GroupValidator:
    """A lease's id is its problem's, sealed for one worker. So it is known again after a restart, with no record."""

    def __init__(self, files: ModelFiles, ledger: Ledger) -> None:
        self._files, self._ledger, self._secret = files, ledger, ledger.lease_secret().encode()

    def lease_id(self, worker: str, problem: Problem) -> str:
        return self._sealed(worker, problem.id)

    def problem_id(self, worker: str, lease_id: str) -> str | None:
        """None unless this worker was given that lease, and the run has not been rolled back since."""
        id = lease_id.partition("#")[0]
        return id if hmac.compare_digest(self._sealed(worker, id).encode(), lease_id.encode()) else None

    def fault_in(self, group: Group, pinned: int | None) -> str | None:
        versions = set(group.versions.tolist())
        if any(turn.length > self._files.context for turn in group.turns):
            return "a sequence longer than the model's context"
        if any(ids.max(initial=0) >= self._files.vocab_size for t in group.turns for ids in (t.observed, t.tokens)):
            return "a token outside the vocabulary"
        if not all(map(self._ledger.version, versions)) or (pinned is not None and versions - {pinned}):
            return "a version that it was not given"
        for picture in group.images:
            try:
                if (image := picture.chunk).digest != picture.digest:
                    return "an image that is not the row's, as that now is"
                self._files.images.measured(image)
            except ProblemError as error:
                return f"an image that cannot be trained on ({error})"
        return "greedy samples" if pinned is None and group.temperature == 0 else None

    def _sealed(self, worker: str, id: str) -> str:
        return f"{id}#{hmac.digest(self._secret, f'{worker}#{id}'.encode(), 'sha256')[:8].hex()}"
