"""How the time to trace and compile a chain, forward and backward, grows with its length."""

import time

import numpy as np

import cudnnwrap as cw


def seconds(ops: int) -> float:
    def chain(x: cw.Tensor) -> cw.Tensor:
        for number in range(ops // 2):
            x = cw.sin(x) * (1 + number / ops)
        return x.sum()

    with cw.Handler("cpu"):
        started = time.perf_counter()
        cw.jit(cw.grad(chain))(cw.tensor(np.ones((8, 8), np.float32)))
        return time.perf_counter() - started


if __name__ == "__main__":
    print("| Ops | First call, s | For each op, ms |\n|---|---|---|")
    for ops in (1000, 3000, 10_000):
        taken = seconds(ops)
        print(f"| {ops:,} | {taken:.2f} | {taken / ops * 1e3:.2f} |")
