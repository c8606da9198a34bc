from asyncrl.config.services import Keep
from asyncrl.store.logs import Log


def test_log_keeps_its_newest_lines_within_the_bound(tmp_path):
    log, text = Log(tmp_path / "worker.log", Keep(log_mb=1)), b"".join(b"line %d\n" % n for n in range(300_000))
    with log.pipe() as pipe:
        pipe.write(text)
    assert log.tail().endswith("line 299999")
    kept = (tmp_path / "worker.log.1").read_bytes() + log.path.read_bytes()
    assert text.endswith(kept)
    assert 400_000 < len(kept) == sum(file.stat().st_size for file in tmp_path.iterdir()) <= 10**6
