"""The assembly of the products' inner loops keeps all its vectors in registers."""

import platform
import re

import pytest

import cudnnwrap as cw
from cudnnwrap.cpu.llvm import machine, tiles
from cudnnwrap.cpu.llvm.gemm_routines import TiledProduct
from cudnnwrap.cpu.llvm.words import Types
from tests.cpu.llvm.compare import needs_llvm

pytestmark = [needs_llvm, pytest.mark.long]
_LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+)\s+\1$", re.MULTILINE)
_MULTIPLICATION = re.compile(r"vfmadd|vdpbf16ps|fmla")
_SPILL = re.compile(r"[yz]mm.*\(%rsp\)|\(%rsp\).*[yz]mm|\bq\d+,.*\[sp")


@pytest.fixture(params=["native", "avx2", "neon"])
def assembling(request, monkeypatch):
    """A machine whose object files are assembly text."""
    if platform.machine() != "x86_64" and request.param == "avx2":
        pytest.skip("needs an x86 processor")
    target = machine.Machine("" if request.param == "native" else "avx2")
    emitter = target._target_machine()
    if request.param == "neon":
        target._llvm.initialize_all_targets()
        target._llvm.initialize_all_asmprinters()
        arm = target._llvm.Target.from_triple("aarch64-linux-gnu")
        emitter = arm.create_target_machine(cpu="neoverse-n1")
        target.vector_bytes, target.registers = 16, 32
    emitter.emit_object = lambda module: emitter.emit_assembly(module).encode()
    target._target_machine = lambda: emitter
    for module in ("tiles", "words", "arithmetic"):
        monkeypatch.setattr(f"cudnnwrap.cpu.llvm.{module}.machine", lambda: target)
    return target


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("dtype", [cw.DataType.FLOAT32, cw.DataType.BFLOAT16])
def test_no_tile_spills(assembling, dtype, is_packed):
    text = assembling._image(TiledProduct(Types.of(dtype), is_packed).source()).decode()
    loops = [body for _, body in _LOOP.findall(text) if _MULTIPLICATION.search(body)]
    largest = tiles.max_vectors() * tiles.max_rows(tiles.max_vectors())
    assert max(len(_MULTIPLICATION.findall(body)) for body in loops) >= largest
    assert not [body for body in loops if _SPILL.search(body)]


def test_an_instruction_set_can_be_held_back():
    held = machine.Machine("avx2")
    assert held.vector_bytes <= 32 and not held.has_bfloat16
    assert "+avx512" not in held._target["features"]
    with pytest.raises(cw.Error, match="CUDNNWRAP_MAX_CPU_ISA must be avx2 or avx512"):
        machine.Machine("avx3")
