"""`asyncrl report`: one page that holds its data, its style and its script, and can load nothing else."""

import base64
import hashlib
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from asyncrl.cli.report import curves
from asyncrl.cli.report.transcripts import decoder, spread, transcript
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.runtime.files import write_atomically
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Kept, Ledger
from asyncrl.store.status import read_status

PAGE_BYTES = 9_000_000
_MOST_GROUPS, _READING_SECONDS = 2000, 4.0
_HERE = Path(__file__).parent


def write_report(run: Path, output: Path | None, steps: str | None, env: str | None) -> str:
    """Gives a sentence about what it wrote."""
    folder = RunFolder.existing(run)
    status, output = read_status(folder, folder.is_claimed()), output or run / "report.html"
    if output.suffix not in (".html", ".htm"):
        raise UserError(f"{output} is no name for a page. End it with .html.")
    with Ledger.open(folder.ledger) as ledger:
        lines = list(ledger.step_metrics(after=0))
        evaluations = [{"step": step, **each} for step, each in ledger.evaluations().items() if each]
        data = {
            "name": folder.path.name,
            "model": (ledger.known("model") or {}).get("name", ""),
            "facts": status.facts(),
            "advice": status.advice,
            "charts": curves.charts([*lines, *evaluations]),
            "timeline": curves.timeline(lines),
        }
        kept = _chosen(ledger.kept(), steps, env)
        groups = _transcripts(folder, ledger, kept, PAGE_BYTES - len(_as_script(data)))
    data |= {"groups": sorted(groups, key=lambda group: group["step"]), "kept": len(kept)}
    try:
        write_atomically(output, _page(data).encode())
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Name another place with --output.") from None
    more = " Choose others with --steps and --env." * (len(groups) < len(kept))
    return f"Wrote {output}, with {status.step} steps and {len(groups)} of the {len(kept)} groups that are kept.{more}"


def _chosen(kept: list[Kept], steps: str | None, env: str | None) -> list[Kept]:
    if env is not None and env not in (known := {each.env for each in kept}):
        raise UserError(f'No group of "{env}" is kept. {suggestion(env, known) if known else ""}')
    wanted = range(sys.maxsize)
    if steps is not None:
        if not (span := re.fullmatch(r"(\d+)(?:-(\d+))?", steps)) or int(span[1]) > int(span[2] or span[1]):
            raise UserError(f'--steps is "{steps}". Write it as 100-200, or as one step.')
        wanted = range(int(span[1]), int(span[2] or span[1]) + 1)
    if not (chosen := [each for each in kept if each.step in wanted and env in (None, each.env)]) and kept:
        steps_kept = [each.step for each in kept]
        raise UserError(f"No such group is kept. Those that are have steps {min(steps_kept)} to {max(steps_kept)}.")
    return chosen


def _transcripts(folder: RunFolder, ledger: Ledger, kept: list[Kept], room: int) -> list[Any]:
    decode, steps, groups = decoder(folder), {number: step for number, _, step, _ in kept}, list[Any]()
    deadline = time.monotonic() + _READING_SECONDS
    for number in spread(kept):
        if (entry := ledger.entry(number)) is None:  # a live run has been rolled back
            continue
        group = transcript(entry, steps[number], ledger, decode)
        if (size := len(_as_script(group).encode())) <= room:
            groups.append(group)
            room -= size
        elif groups:
            break
        if len(groups) >= _MOST_GROUPS or time.monotonic() > deadline:
            break
    return groups


def _as_script(data: Any) -> str:
    """With no "<", no text can end the element that holds it."""
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    return text.encode(errors="replace").decode()


def _page(data: dict[str, Any]) -> str:
    style = (_HERE / "page.css").read_text("utf-8")
    script = "".join((_HERE / name).read_text("utf-8") for name in ("elements.js", "charts.js", "transcripts.js"))
    style_hash, script_hash = (
        base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in (style, script)
    )
    policy = f"default-src 'none'; img-src data:; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'"
    parts = {"policy": policy, "style": style, "script": script, "data": _as_script(data)}
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], (_HERE / "page.html").read_text("utf-8"))
