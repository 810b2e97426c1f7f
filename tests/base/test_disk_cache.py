"""The cache on disk, and the timed choices and compiled kernels that it holds."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.base import disk_cache as disk
from cudnnwrap.base.disk_cache import DiskCache
from cudnnwrap.library.operation import Operation


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDNNWRAP_CACHE", str(tmp_path))
    return tmp_path


def test_entries_are_kept_by_setting_and_key(folder):
    assert DiskCache("a", 1).get("key", lambda: b"one") == b"one"
    assert DiskCache("a", 1).get("key", lambda: b"two") == b"one"
    assert DiskCache("a", 2).get("key", lambda: b"three") == b"three"
    assert DiskCache("a", 1).get("other", lambda: b"four") == b"four"


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    DiskCache("a").get("key", lambda: b"one")
    (path,) = (folder / "a").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert DiskCache("a").get("key", lambda: b"two") == b"two"
    assert DiskCache("a").get("key", lambda: b"three") == b"two"


def test_writers_may_race(folder):
    def get(number):
        return DiskCache("a").get(str(number // 8), lambda: bytes([number // 8]) * 100_000)

    with ThreadPoolExecutor(8) as pool:
        assert [set(x) for x in pool.map(get, range(160))] == [{n // 8} for n in range(160)]
    assert len(list((folder / "a").iterdir())) == 20


def test_it_is_not_used_when_off_unwritable_or_open_to_others(folder, monkeypatch):
    (folder / "file").touch()
    (folder / "a").mkdir()
    os.chmod(folder / "a", 0o777)
    for place in ("", folder / "file", folder):
        monkeypatch.setenv("CUDNNWRAP_CACHE", str(place))
        assert [DiskCache("a").get("key", lambda x=x: x) for x in (b"1", b"2")] == [b"1", b"2"]


def test_it_stays_bounded(folder, monkeypatch):
    monkeypatch.setattr(disk, "_MAX_BYTES", 10_000)
    cache = DiskCache("a")
    for number in range(100):
        cache.get(str(number), lambda: bytes(1000))
    assert 5 < len(list((folder / "a").iterdir())) < 13


def product(x, w):
    return cw.conv2d(x, w, padding=1).reshape(2, -1) @ cw.ones((128, 4))


def test_choices_and_kernels_are_made_once_for_all_handlers(fake_gpu, folder, monkeypatch):
    timed, real = [], Operation.seconds

    def second_is_fastest(operation, buffers):
        assert real(operation, buffers) > 0
        timed.append(operation)
        return 0.5 if [x.name for x in timed].count(operation.name) == 2 else 1

    monkeypatch.setattr(Operation, "seconds", second_is_fastest)
    arrays = np.ones((2, 8, 4, 4), np.float32), np.ones((8, 8, 3, 3), np.float32)

    def methods(**options):
        with cw.Handler("cuda", **options), cw.defaults(compiler=cw.Compiler()):
            f = cw.jit(product)
            assert f(*arrays).numpy()[0, 0] == 8 * 8 * 100
            return [
                x.method for x in f.plan.program.operations if x.alternatives or x.name != "kernel"
            ]

    usual = methods(deterministic=True)
    assert not timed
    chosen, count = methods(), len(timed)
    assert chosen[1] == "cuBLASLt 2.0.0.0.0.0.0.0.0" and chosen[0] == timed[1].method != usual[0]
    entries = {path: path.stat().st_mtime_ns for path in folder.glob("*/*")}
    assert methods() == chosen and len(timed) == count
    assert entries == {path: path.stat().st_mtime_ns for path in folder.glob("*/*")}
    assert {path.parent.name for path in entries} == {"choices", "cubins"}
    timed.clear()  # the patch may outlive the check for leaks
