"""Damaged files, false headers and enormous data are refused by name, in little memory."""

import gzip
import io
import os
import struct
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import cudnnwrap as cw
from layers.data import DataError, load, preprocess
from tests.layers.damage import damaged
from tests.layers.data.idx_files import write_folder
from tests.reliability.children import cap_memory, in_child

IMAGES = "train-images-idx3-ubyte"
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 8, 8), np.uint8)
MIB, GIB = 1 << 20, 1 << 30


def idx(folder):
    write_folder(folder, count=6)


def packed_idx(folder):
    for path in write_folder(folder, count=6).iterdir():
        path.write_bytes(gzip.compress(path.read_bytes(), mtime=0))


def cifar10(folder):
    for name in ("data_batch_1.bin", "test_batch.bin"):
        (folder / name).write_bytes(bytes([1, *PIXELS.tobytes() * 12]) * 2)
    (folder / "batches.meta.txt").write_text("plane\ncar\n")


def cifar100(folder):
    for name in ("train.bin", "test.bin"):
        (folder / name).write_bytes(bytes([1, 50, *PIXELS.tobytes() * 12]) * 2)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(folder, method=zipfile.ZIP_DEFLATED, **members):
    with zipfile.ZipFile(folder / "set.npz", "w") as archive:
        for name, data in {"x": npy(PIXELS), "y": npy([0, 1, 0, 1]), **members}.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), data, method)


def loads_or_is_refused(folder):
    try:
        sets = load(folder)
    except DataError as error:
        assert str(folder) in str(error)
        return
    for data in sets:
        ((images, labels),) = data.batches(len(data))
        assert np.isfinite(images).all() and 0 <= labels.min() <= labels.max() < len(data.classes)


@pytest.mark.parametrize("write", [idx, packed_idx, cifar10, cifar100, npz])
def test_fuzzed_files(tmp_path, write):
    write(tmp_path)
    files = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}

    @settings(max_examples=150)
    @given(st.sampled_from(list(files)), st.data())
    def check(path, data):
        path.write_bytes(data.draw(damaged(files[path], within=16)))
        try:
            loads_or_is_refused(tmp_path)
        finally:
            path.write_bytes(files[path])

    check()


@pytest.mark.filterwarnings("ignore:Reading `.npy`", "ignore::DeprecationWarning")
def test_fuzzed_arrays_in_a_sound_archive(tmp_path):
    @settings(max_examples=150)
    @given(damaged(npy(PIXELS), within=70))
    def check(data):
        npz(tmp_path, x=data)
        loads_or_is_refused(tmp_path)

    check()


@pytest.mark.parametrize("write", [idx, packed_idx, cifar10, npz])
def test_a_file_cut_anywhere_is_refused(tmp_path, write):
    write(tmp_path)
    path = max(sorted(tmp_path.iterdir()), key=os.path.getsize)
    whole = path.stat().st_size
    for size in reversed([*range(20), *range(20, whole, whole // 40), whole - 1]):
        os.truncate(path, size)
        with pytest.raises(DataError, match=path.name):
            load(tmp_path)


def sparse(path, start, size):
    """A file of zeros that takes no space on the disk."""
    path.write_bytes(start)
    os.truncate(path, size)


def idx_header(count):
    return struct.pack(">4I", 0x803, count, 1024, 1024)


def packed_zeros(folder, claimed_mib, held_mib):
    zeros = gzip.compress(bytes(MIB)) * held_mib
    (folder / IMAGES).write_bytes(gzip.compress(idx_header(claimed_mib)) + zeros)


def npy_header(shape, kind="u1"):
    header = {"descr": kind, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def npz_claiming(folder, size):
    """The archive's own directory states a false size."""
    with zipfile.ZipFile(folder / "set.npz", "a") as archive:
        archive.writestr("more.npy", b"")
        archive.getinfo("more.npy").file_size = size


REFUSALS = {
    "IDX claims more": (idx, lambda at: packed_zeros(at, 7000, 1), "holds only 1,048,576"),
    "IDX, packed and cut": (idx, lambda at: packed_zeros(at, 7000, 100), "holds only 104,857,600"),
    "IDX, large and cut": (
        idx,
        lambda at: sparse(at / IMAGES, idx_header(7000), 6 * GIB),
        "holds only 6,442",
    ),
    "IDX unpacks without end": (idx, lambda at: packed_zeros(at, 1, 20_000), "holds more"),
    "IDX past the limit": (idx, lambda at: packed_zeros(at, 9000, 9000), "8 GiB"),
    "IDX past the memory": (
        idx,
        lambda at: sparse(at / IMAGES, idx_header(1024), GIB + 16),
        "not fit in memory",
    ),
    "CIFAR past the limit": (
        cifar10,
        lambda at: sparse(at / "test_batch.bin", b"", 3073 << 22),
        "8 GiB",
    ),
    "CIFAR, large and cut": (
        cifar10,
        lambda at: sparse(at / "test_batch.bin", b"", 6 * GIB),
        "not whole records",
    ),
    "CIFAR's names": (cifar10, lambda at: sparse(at / "batches.meta.txt", b"", GIB), "too large"),
    "npz claims more": (npz, lambda at: npz(at, x=npy_header((9, 1 << 20, 1 << 20))), "claims"),
    "npz of empty names": (npz, lambda at: npz(at, classes=npy_header((GIB,), "<U0")), "claims"),
    "npz of no array": (npz, lambda at: npz(at, x=b"plain text"), "damaged"),
    "npz past the limit": (npz, lambda at: npz_claiming(at, 9 * GIB), "8 GiB"),
    "npz in bzip2": (npz, lambda at: npz(at, zipfile.ZIP_BZIP2), "savez"),
}


def refusal(read, kind):
    def capped():
        cap_memory(64 * MIB)
        with pytest.raises(kind) as caught:
            read()
        return str(caught.value)

    return in_child(capped)


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals_need_little_memory(tmp_path, case):
    write, spoil, words = REFUSALS[case]
    write(tmp_path)
    spoil(tmp_path)
    message = refusal(lambda: load(tmp_path), DataError)
    assert str(tmp_path) in message and words in message


def png_claiming(side):
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "PNG")
    data = bytearray(file.getvalue())
    data[16:24] = struct.pack(">2I", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return data


@pytest.mark.parametrize(
    ("side", "words"), [(13_378, "178956970 pixels"), (2**31 - 1, "pixels"), (9000, "memory")]
)
@pytest.mark.parametrize("read", [cw.open_image, cw.from_image, preprocess])
def test_an_enormous_picture_is_refused(tmp_path, read, side, words):
    (tmp_path / "huge.png").write_bytes(png_claiming(side))
    message = refusal(lambda: read(tmp_path / "huge.png"), cw.ArgumentError)
    assert "huge.png" in message and words in message


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP"])
def test_fuzzed_pictures(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1 << 16)
    exif, path = Image.Exif(), tmp_path / "picture"
    exif[0x0112] = 6
    Image.fromarray(PIXELS[:3].T).save(path, kind, exif=exif)

    @settings(max_examples=60)
    @given(damaged(path.read_bytes()))
    def check(data):
        path.write_bytes(data)
        try:
            assert preprocess(path, size=4, channels=3).shape == (3, 4, 4)
        except DataError as error:
            assert str(path) in str(error)

    check()
