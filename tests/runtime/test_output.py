import subprocess
import sys
from pathlib import Path


def exit_status_of_print_to_a_full_disk(setup):
    code = f"import asyncrl.runtime.output as output; {setup}; print('lost', flush=True)"
    with Path("/dev/full").open("w") as full:
        return subprocess.run([sys.executable, "-c", code], stdout=full, stderr=full, check=False).returncode


def test_output_on_a_full_disk_fails_no_print():
    assert exit_status_of_print_to_a_full_disk("pass") != 0
    assert exit_status_of_print_to_a_full_disk("output.tolerate_lost_output()") == 0
