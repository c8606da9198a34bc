"""Writes the page of `asyncrl report`. It holds its own data, style and script, and can load nothing else."""

import base64
import hashlib
import json
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asyncrl.cli.report import curves
from asyncrl.cli.report.selection import filter_groups, in_stratified_order
from asyncrl.cli.report.transcripts import load_decoder, transcript
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import write_atomically
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Kept, Ledger
from asyncrl.store.status import read_status

_MAX_DATA_BYTES = 9_000_000
_MAX_GROUPS = 2000
_READING_SECONDS = 4.0
_SCRIPTS = ("elements.js", "charts.js", "transcripts.js")  # The first defines what the others use.


def write_report(run: Path, output: Path | None = None, steps: str | None = None, env: str | None = None) -> str:
    """Writes the page, and returns a sentence that says what it holds. `steps` and `env` filter the transcripts."""
    folder = RunFolder.existing(run)
    status = read_status(folder, folder.is_claimed())
    output = output or run / "report.html"
    if output.suffix not in (".html", ".htm"):
        raise UserError(f"{output} is no name for a page. End it with .html.")

    with Ledger.open(folder.ledger) as ledger:
        step_lines = list(ledger.step_metrics(after=0))
        eval_lines = [{"step": step, **metrics} for step, metrics in ledger.evaluations().items() if metrics]
        model = ledger.known("model") or {}
        data: dict[str, Any] = {
            "name": folder.path.name,
            "model": model.get("name", ""),
            "facts": status.facts(),
            "advice": status.advice,
            "charts": curves.charts([*step_lines, *eval_lines]),
            "timeline": curves.timeline(step_lines),
        }
        kept = filter_groups(ledger.kept(), steps, env)
        transcripts = _read_transcripts(folder, ledger, kept, _MAX_DATA_BYTES - _embedded_size(data))
    data["groups"] = sorted(transcripts, key=lambda group: group["step"])
    data["kept"] = len(kept)

    try:
        write_atomically(output, _render_page(data).encode())
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Name another place with --output.") from None
    summary = (
        f"Wrote {output}, with {status.step} steps and {len(transcripts)} of the {len(kept)} groups that are kept."
    )
    if len(transcripts) < len(kept):
        summary += " Choose others with --steps and --env."
    return summary


def _read_transcripts(folder: RunFolder, ledger: Ledger, kept: Sequence[Kept], free_bytes: int) -> list[dict[str, Any]]:
    """Returns the transcripts of as many groups as the limits on bytes, groups and time allow."""
    decode = load_decoder(folder)
    deadline = time.monotonic() + _READING_SECONDS
    transcripts = []
    for group in in_stratified_order(kept):
        entry = ledger.entry(group.number)
        if entry is None:  # A live run has been rolled back since its groups were listed.
            continue
        candidate = transcript(entry, group.step, ledger, decode)
        size = _embedded_size(candidate)
        if size <= free_bytes:
            transcripts.append(candidate)
            free_bytes -= size
        elif transcripts:  # The page is full. While it is empty, a smaller group may still fit.
            break
        if len(transcripts) >= _MAX_GROUPS or time.monotonic() > deadline:
            break
    return transcripts


def _render_page(data: dict[str, Any]) -> str:
    """Fills in page.html, with a content security policy that allows only the page's own style, script and images."""
    style = _read_asset("page.css")
    script = "".join(_read_asset(name) for name in _SCRIPTS)
    policy = f"default-src 'none'; img-src data:; style-src {_policy_hash(style)}; script-src {_policy_hash(script)}"
    parts = {"policy": policy, "style": style, "script": script, "data": _embedded_json(data)}
    # All placeholders are replaced in one pass, so one that appears in a user's text stays text.
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], _read_asset("page.html"))


def _embedded_json(data: Any) -> str:
    """Returns JSON for a <script> element. Every "<" is escaped, so no text in it can close that element."""
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    text = text.replace("<", "\\u003c")
    return text.encode(errors="replace").decode()  # UTF-8 cannot hold a lone surrogate.


def _embedded_size(data: Any) -> int:
    return len(_embedded_json(data).encode())


def _policy_hash(source: str) -> str:
    """Returns the words with which a content security policy allows exactly this inline style or script."""
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def _read_asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")
