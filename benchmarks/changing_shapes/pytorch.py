"""A network's training step in eager PyTorch."""

import functools
from typing import Any

import torch

from benchmarks.changing_shapes.networks import Library, Network, Training
from benchmarks.workloads import Array, weights


def make(network: Network, mode: str, device: str) -> Training:
    # `cudnn.benchmark` stays off, as PyTorch advises for sizes that change.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    functional, arange = torch.nn.functional, functools.partial(torch.arange, device=device)
    net, logits = network.build(Library(torch.nn, functional, arange, torch.where))
    start = weights({name: tuple(x.shape) for name, x in net.named_parameters()})
    net.load_state_dict({name: torch.from_numpy(x) for name, x in start.items()}, strict=False)
    net.to(device, memory_format=torch.channels_last)
    trainer = torch.optim.Adam(net.parameters(), fused=True)

    def step(inputs: Any, labels: Any) -> Any:
        trainer.zero_grad()
        loss = functional.cross_entropy(logits(inputs), labels)
        loss.backward()
        trainer.step()
        return loss.detach()

    def upload(array: Array) -> Any:
        return torch.from_numpy(array).to(device)

    sync = (lambda: None) if device == "cpu" else torch.cuda.synchronize
    return Training(step, upload, sync, torch.cuda.max_memory_allocated)
