"""What the model takes an H100 SXM to be. Times are in seconds, and latencies in cycles."""

CAPABILITY = 90
MULTIPROCESSORS, SCHEDULERS, CLOCK = 132, 4, 1.755e9
WARP = 32

MOST_THREADS, MOST_BLOCKS, REGISTERS, SHARED_BYTES = 2048, 32, 65536, 228 << 10
"""Of one multiprocessor."""
RESERVED_SHARED_BYTES = 1024
"""The start of each block's shared memory is the system's."""

SECTOR, LINE, BANKS = 32, 128, 32
L1_BYTES, L2_BYTES = 256 << 10, 50 << 20
"""Shared memory is taken out of L1."""
DRAM_RATE, L2_RATE = 3.0e12, 5.5e12
L1_LATENCY, L2_LATENCY, DRAM_LATENCY = 35, 280, 800
SHARED_LATENCY, BARRIER_LATENCY, BRANCH_LATENCY = 30, 30, 6

LAUNCH = 1.5e-6
LIBRARY_LAUNCH, LIBRARY_RATE = 2e-6, 2.6e12
FLOPS = {"bfloat16": 600e12, "tf32": 300e12, "float32": 50e12}
"""That a library's products reach."""

_PIPES = {
    "alu": "IADD3 LOP3 SHF LEA ISETP FSETP SEL FSEL PRMT MOV FMNMX IMNMX VIMNMX VIADDMNMX PLOP3 "
    "VIMNMX3 F2FP I2FP FSET P2R R2P SGXT IABS FCHK CS2R BMSK",
    "imad": "IMAD IDP",
    "xu": "MUFU F2F I2F F2I FRND POPC FLO BREV",
    "fp64": "DADD DMUL DFMA DSETP",
}
PIPE_OF = {opcode: pipe for pipe, opcodes in _PIPES.items() for opcode in opcodes.split()}
PIPE_CYCLES = {"issue": 1, "alu": 2, "imad": 2, "xu": 8, "fp64": 2}
"""How long a warp's instruction holds a scheduler's pipe. Each one is issued, and float32
arithmetic has no narrower pipe than that."""


def latency(opcode: str) -> int:
    """Until the result of an instruction that does not access memory can be used."""
    if opcode in ("S2R", "S2UR", "SHFL", "REDUX"):
        return 25
    return 18 if PIPE_OF.get(opcode) == "xu" else 5


def resident_blocks(warps: int, registers: int, shared_bytes: int) -> int:
    """How many blocks a multiprocessor holds at once."""
    threads, registers = warps * WARP, -(-registers // 8) * 8
    by_shared = SHARED_BYTES // max(shared_bytes, RESERVED_SHARED_BYTES)
    by_registers = REGISTERS // (threads * registers)
    return max(min(MOST_BLOCKS, MOST_THREADS // threads, by_registers, by_shared), 1)
