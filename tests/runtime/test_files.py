import subprocess
import sys
from pathlib import Path


def test_output_on_a_full_disk_fails_no_print():
    code = "import asyncrl.files as p; {}; print('lost', flush=True)"
    with Path("/dev/full").open("w") as full:
        statuses = [
            subprocess.run([sys.executable, "-c", code.format(call)], stdout=full, stderr=full, check=False).returncode
            for call in ("pass", "p.tolerate_lost_output()")
        ]
    assert statuses[0] != 0 == statuses[1]
