"""The ways in which a file is damaged."""

FAULTS = ["half", "empty", "garbled", "missing"]
GARBLED_BYTES = 64


def damaged(data, fault, rng):
    """Returns a file's bytes after a fault, or None if it is missing. Garbling leaves a safetensors header intact."""
    if fault == "missing":
        return None
    if fault == "garbled":
        return garbled(data, len(data) * 3 // 4, rng)
    return data[: len(data) // 2] if fault == "half" else b""


def garbled(data, start, rng):
    return data[:start] + rng.randbytes(GARBLED_BYTES) + data[start + GARBLED_BYTES :]


def ledger_faults(ledger, rng):
    """Yields the ledger with each page garbled in turn: at its header, and at its end, where SQLite puts the rows."""
    page_size = int.from_bytes(ledger[16:18], "big")
    for start in range(0, len(ledger), page_size):
        page = start // page_size + 1
        yield f"head of page {page}", garbled(ledger, start, rng)
        yield f"end of page {page}", garbled(ledger, start + page_size - GARBLED_BYTES, rng)
