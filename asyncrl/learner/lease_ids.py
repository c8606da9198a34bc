"""Signs lease ids, so that the learner takes a result only from the worker that was given the lease."""

import hmac


class LeaseIds:
    """Signs and checks lease ids.

    A lease id is a problem id with an HMAC for one worker. So it can be checked after a restart, with no record.
    """

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    def sign(self, worker: str, problem_id: str) -> str:
        signature = hmac.digest(self._secret, f"{worker}#{problem_id}".encode(), "sha256")
        return f"{problem_id}#{signature[:8].hex()}"

    def problem_id(self, worker: str, lease_id: str) -> str | None:
        """Returns None unless this worker was given the lease, and the run has not been rolled back since."""
        problem_id = lease_id.partition("#")[0]
        expected = self.sign(worker, problem_id)
        return problem_id if hmac.compare_digest(expected.encode(), lease_id.encode()) else None
