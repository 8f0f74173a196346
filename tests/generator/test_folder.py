import resource

import pytest

from octile_gen.build.folder import LEDGER, differences, sync
from octile_gen.errors import GeneratorError


def test_only_changed_files_are_written(tmp_path):
    sync(tmp_path, {"same": b"1", "src/changed": b"1"})
    before = (tmp_path / "same").stat()
    wanted = {"same": b"1", "src/changed": b"2"}
    assert differences(tmp_path, wanted) == ["src/changed"]
    sync(tmp_path, wanted)
    assert (tmp_path / "same").stat().st_ino == before.st_ino
    assert differences(tmp_path, wanted) == []


def test_only_its_own_files_are_removed(tmp_path):
    sync(tmp_path, {"src/old.cu": b"generated"})
    (tmp_path / "src/copy.cu").write_bytes(b"generated")
    sync(tmp_path, {"src/new.cu": b"generated"})
    assert {path.name for path in (tmp_path / "src").iterdir()} == {"copy.cu", "new.cu"}


def test_a_strangers_file_is_not_replaced_and_nothing_is_written(tmp_path):
    (tmp_path / "build.ninja").write_bytes(b"theirs")
    with pytest.raises(GeneratorError, match=r"build\.ninja exists"):
        sync(tmp_path, {"a": b"ours", "build.ninja": b"ours"})
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"theirs"]


def test_a_ledger_cannot_reach_out_of_its_folder(tmp_path):
    outside, folder = tmp_path / "outside", tmp_path / "out"
    outside.touch()
    sync(folder, {"a": b""})
    (folder / "link").symlink_to(tmp_path)
    with (folder / LEDGER).open("a") as ledger:
        ledger.write(f"../outside\n{outside}\nlink/outside\n\n.\n")
    sync(folder, {})
    assert outside.exists() and not (folder / "a").exists()


def test_a_full_disk_leaves_the_old_content(tmp_path):
    sync(tmp_path, {"a": b"old"})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            sync(tmp_path, {"a": bytes(2**24 + 1)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "a").read_bytes() == b"old"
    assert {path.name for path in tmp_path.iterdir()} == {"a", LEDGER}
