"""Opens a million rows in each format, and compares that with loading them all with the standard library.

python -m benchmarks.large_data
"""

import gzip
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import pyarrow.json
import pyarrow.parquet

from asyncrl.data.datafile import DataFile

ROWS = 1_000_000

RowGetter = Callable[[int], dict]


def write_files(folder: Path) -> list[Path]:
    """Writes the same rows in each format, JSON Lines first."""
    rows = [{"prompt": f"Some words to pad the question out. What follows {n}?", "answer": n + 1} for n in range(ROWS)]
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    table = "prompt,answer\n" + "".join(f"{row['prompt']},{row['answer']}\n" for row in rows)
    contents = {
        "jsonl": lines,
        "jsonl.gz": gzip.compress(lines, 1),
        "json": json.dumps(rows).encode(),
        "csv": table.encode(),
    }
    for suffix, content in contents.items():
        (folder / f"rows.{suffix}").write_bytes(content)
    pyarrow.parquet.write_table(pyarrow.json.read_json(folder / "rows.jsonl"), folder / "rows.parquet")
    return [folder / f"rows.{suffix}" for suffix in (*contents, "parquet")]


def open_with_asyncrl(path: Path) -> RowGetter:
    return DataFile(path).row


def load_all(path: Path) -> RowGetter:
    with path.open() as lines:
        rows = [json.loads(line) for line in lines]
    return rows.__getitem__


def measure(open_rows: Callable[[Path], RowGetter], path: Path) -> tuple[float, float]:
    """Returns the seconds until the last row has been read, and the megabytes that are then held."""
    memory_before = psutil.Process().memory_info().rss
    began = time.monotonic()
    get_row = open_rows(path)
    assert get_row(ROWS - 1)["answer"] == ROWS
    seconds = time.monotonic() - began
    return seconds, (psutil.Process().memory_info().rss - memory_before) / 1e6


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as new_process:
        paths = new_process.apply(write_files, [Path(folder)])
        baseline, megabytes = new_process.apply(measure, [load_all, paths[0]])
        print(f"Loading them all: {baseline:.1f} s, {megabytes:.0f} MB")
        for path in paths:
            seconds, megabytes = new_process.apply(measure, [open_with_asyncrl, path])
            print(f"{path.name}: {seconds:.1f} s ({seconds / baseline:.1f} times that), {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
