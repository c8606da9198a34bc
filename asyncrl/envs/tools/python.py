"""The built-in tool `python`: each call is a new program, in the sandbox that the `code` kind uses."""

from asyncrl.envs.graders.code.running import in_turn, proven_sandbox, run_script
from asyncrl.envs.graders.code.sandbox import Command, Megabytes, Seconds
from asyncrl.runtime.errors import shortened

_LONGEST_OUTPUT = 4000


async def python(
    code: str,
    *,
    sandbox: Command = "bubblewrap",
    time_limit: Seconds = 10.0,
    memory_mb: Megabytes = 1024,
    libraries: tuple[str, ...] = (),
) -> str:
    """Runs a Python program, and gives what it prints. Nothing is kept between calls."""
    output = await in_turn(lambda: run_script(proven_sandbox(sandbox, time_limit, memory_mb, libraries), code))
    return shortened(output.rstrip(), _LONGEST_OUTPUT) or "It printed nothing."
