"""A workload in cudnnwrap, plain or jitted."""

import cudnnwrap as cw
import layers
from benchmarks.side import Side
from benchmarks.workloads import Workload, weights


def make(workload: Workload, mode: str, device: str, half: bool) -> Side:
    cw.set_default_handler(handler := cw.Handler(device, seed=0))
    net = layers.Sequential(*workload.build(layers))
    net.load_state_dict(
        weights({name: x.shape for name, x in net.named_parameters()}), strict=False
    )
    trainer, batch = layers.Adam(net.parameters()), [cw.tensor(x) for x in workload.batch(device)]

    def step(images: cw.Tensor, labels: cw.Tensor) -> cw.Tensor:
        with cw.autocast(cw.DataType.BFLOAT16 if half else None):
            loss = cw.cross_entropy(net(images), labels)
        loss.backward()
        trainer.step()
        return loss

    run = cw.jit(step) if mode == "jit" else step
    return Side(lambda: run(*batch), handler.sync, lambda: handler.memory_stats().peak)
