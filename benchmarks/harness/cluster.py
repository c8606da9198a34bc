"""Runs a project's learner and workers as separate processes on this machine."""

from contextlib import contextmanager

from benchmarks.harness.forking import fork_command
from benchmarks.harness.scraping import free_port


class Cluster:
    """Starts learners and workers, whose output all goes to the project's file `log`.

    Every learner gets the same settings and address, so workers find one that has been started again.
    """

    def __init__(self, project, *settings):
        self._project = project
        self._settings = settings
        self.port = free_port()
        self.address = f"tcp://127.0.0.1:{self.port}"
        self.processes = []
        self.log = project.folder / "log"
        self.log.touch()

    def start_learner(self, prepare=None):
        arguments = ["learner", self._project.config, *self._settings, f"learner.listen={self.address}"]
        return self.start(arguments, self._project.folder, prepare)

    def start_worker(self, address=None):
        arguments = ["rollout", "--learner", address or self.address, "--key", self._project.run / "worker.key"]
        return self.start(arguments, self._project.folder)

    def start(self, arguments, cwd, prepare=None):
        """Starts any command. `prepare` is called in its process first."""
        process = fork_command(arguments, cwd, self.log, self.log, prepare)
        self.processes.append(process)
        return process


@contextmanager
def local_cluster(project, *settings):
    """Yields a `Cluster`, and kills its processes at the end of the block."""
    cluster = Cluster(project, *settings)
    try:
        yield cluster
    finally:
        for process in cluster.processes:
            process.kill()
