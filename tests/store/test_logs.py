from asyncrl.config.services import Keep
from asyncrl.store.logs import Log


def test_log_keeps_its_newest_lines_within_the_size_limit(tmp_path):
    log = Log(tmp_path / "worker.log", Keep(log_mb=1))
    written = b"".join(b"line %d\n" % number for number in range(300_000))
    with log.pipe() as pipe:
        pipe.write(written)

    assert log.tail().endswith("line 299999")
    rotated_file = tmp_path / "worker.log.1"
    kept = rotated_file.read_bytes() + log.path.read_bytes()
    assert written.endswith(kept)
    bytes_on_disk = sum(file.stat().st_size for file in tmp_path.iterdir())
    assert bytes_on_disk == len(kept)
    assert 400_000 < bytes_on_disk <= 1_000_000
