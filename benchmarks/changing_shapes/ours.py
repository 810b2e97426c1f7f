"""A network's training step in cudnnwrap, plain or jitted."""

import cudnnwrap as cw
import layers
from benchmarks.changing_shapes.networks import Library, Network, Training
from benchmarks.workloads import weights


def make(network: Network, mode: str, device: str) -> Training:
    cw.set_default_handler(handler := cw.Handler(device, seed=0))
    net, logits = network.build(Library(layers, cw, cw.arange, cw.where))
    start = weights({name: x.shape for name, x in net.named_parameters()})
    net.load_state_dict(start, strict=False)
    trainer = layers.Adam(net.parameters())

    def step(inputs: cw.Tensor, labels: cw.Tensor) -> cw.Tensor:
        loss = cw.cross_entropy(logits(inputs), labels)
        loss.backward()
        trainer.step()
        return loss

    run = step if mode == "plain" else cw.jit(step)
    return Training(run, cw.tensor, handler.sync, lambda: handler.memory_stats().peak)
