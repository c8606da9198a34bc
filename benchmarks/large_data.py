"""Open a million rows in each format, beside loading them all with the standard library.

python -m benchmarks.large_data
"""

import gzip
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow.json
import pyarrow.parquet

from asyncrl.data.datafile import DataFile

ROWS = 1_000_000


def write(folder: Path) -> list[Path]:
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


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, spawn.Pool(1, maxtasksperchild=1) as fresh:
        paths = fresh.apply(write, [Path(folder)])
        loading, held = fresh.apply(measure, [paths[0], False])
        print(f"Loading them all: {loading:.1f} s, {held:.0f} MB")
        for path in paths:
            seconds, held = fresh.apply(measure, [path, True])
            print(f"{path.name}: {seconds:.1f} s ({seconds / loading:.1f} times that), {held:.0f} MB")


def measure(path: Path, is_ours: bool) -> tuple[float, float]:
    began, before = time.monotonic(), psutil.Process().memory_info().rss
    row = DataFile(path).row if is_ours else list(map(json.loads, path.open())).__getitem__
    assert row(ROWS - 1)["answer"] == ROWS
    return time.monotonic() - began, (psutil.Process().memory_info().rss - before) / 1e6


if __name__ == "__main__":
    main()
