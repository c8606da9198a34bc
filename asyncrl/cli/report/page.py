"""Gathers the report of one run: its status, curves, timeline and transcripts."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asyncrl.cli.report.curves import read_curves, read_marks
from asyncrl.cli.report.html import embedded_size, require_page_name, write_page
from asyncrl.cli.report.selection import select_groups
from asyncrl.cli.report.transcripts import load_decoder, transcript
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Kept, Ledger
from asyncrl.store.status import read_status

_MAX_DATA_BYTES = 9_000_000
_MAX_GROUPS = 2000
_READING_SECONDS = 4.0
_LEAST_GROUPS = 50  # So many are read, however slow the disk is.


def write_report(run: Path, output: Path | None = None, steps: str | None = None, env: str | None = None) -> str:
    """Writes the page, and returns a sentence that says what it holds. `steps` and `env` filter the transcripts."""
    folder = RunFolder.existing(run)
    status = read_status(folder, folder.is_claimed())
    output = output or run / "report.html"
    require_page_name(output)

    with Ledger.open(folder.ledger) as ledger:
        curves = read_curves(ledger)
        model = ledger.known("model") or {}
        data: dict[str, Any] = {
            "name": folder.path.name,
            "model": model.get("name", ""),
            "facts": status.facts(),
            "advice": status.advice,
            "charts": curves.charts(),
            "marks": read_marks(ledger),
            "timeline": list(curves.timeline),
        }
        sample, kept = select_groups(ledger.kept(), steps, env)
        transcripts = _read_transcripts(folder, ledger, sample, _MAX_DATA_BYTES - embedded_size(data))
    data["groups"] = sorted(transcripts, key=lambda group: group["step"])
    data["kept"] = kept

    write_page(output, "page.html", ["charts.js", "timeline.js", "transcripts.js"], data)
    summary = f"Wrote {output}, with {status.step} steps and {len(transcripts)} of the {kept} groups that are kept."
    if len(transcripts) < kept:
        summary += " Choose others with --steps and --env."
    return summary


def _read_transcripts(
    folder: RunFolder, ledger: Ledger, sample: Sequence[Kept], free_bytes: int
) -> list[dict[str, Any]]:
    """Returns the transcripts of as many groups as the limits on bytes, groups and time allow."""
    if not sample:
        return []
    decode = load_decoder(folder)
    deadline = time.monotonic() + _READING_SECONDS
    transcripts = []
    for group in sample:
        entry = ledger.entry(group.number)
        if entry is None:  # A live run has been rolled back since its groups were listed.
            continue
        candidate = transcript(entry, group.step, ledger, decode)
        size = embedded_size(candidate)
        if size <= free_bytes:
            transcripts.append(candidate)
            free_bytes -= size
        elif transcripts:  # The page is full. While it is empty, a smaller group may still fit.
            break
        if len(transcripts) >= _MAX_GROUPS or (len(transcripts) >= _LEAST_GROUPS and time.monotonic() > deadline):
            break
    return transcripts
