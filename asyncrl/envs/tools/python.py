"""The built-in tool `python`. Each call is a new program, in the sandbox that the `code` kind uses."""

from asyncrl.envs.graders.code.running import in_sandbox_thread, run_script, verified_sandbox
from asyncrl.envs.graders.code.sandbox import Command, Megabytes, Seconds
from asyncrl.runtime.errors import shortened

_MAX_OUTPUT_LENGTH = 4000


# The model reads this function's docstring, so it is part of the prompt.
async def python(
    code: str,
    *,
    sandbox: Command = "bubblewrap",
    time_limit: Seconds = 10.0,
    memory_mb: Megabytes = 1024,
    libraries: tuple[str, ...] = (),
) -> str:
    """Runs a Python program, and gives what it prints. Nothing is kept between calls."""

    def run() -> str:
        return run_script(verified_sandbox(sandbox, time_limit, memory_mb, libraries), code)

    output = await in_sandbox_thread(run)
    return shortened(output.rstrip(), _MAX_OUTPUT_LENGTH) or "It printed nothing."
