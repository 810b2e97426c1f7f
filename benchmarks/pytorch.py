"""A workload in PyTorch: eager, compiled, or compiled and captured whole in a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.side import Side
from benchmarks.workloads import Workload, weights


def make(workload: Workload, mode: str, device: str, half: bool) -> Side:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # the same precision as ours
    net = torch.nn.Sequential(*workload.build(torch.nn))
    start = weights({name: tuple(x.shape) for name, x in net.named_parameters()})
    net.load_state_dict({name: torch.from_numpy(x) for name, x in start.items()}, strict=False)
    net.to(device, memory_format=torch.channels_last)
    images, labels = (torch.from_numpy(x).to(device) for x in workload.batch(device))
    if images.ndim == 4:
        images = images.to(memory_format=torch.channels_last)
    trainer = torch.optim.Adam(net.parameters(), fused=True, capturable=mode == "graph")

    def forward() -> Any:
        with torch.autocast(images.device.type, torch.bfloat16, half, cache_enabled=False):
            return torch.nn.functional.cross_entropy(net(images), labels)

    run = forward if mode == "eager" else torch.compile(forward)

    def step() -> Any:
        trainer.zero_grad()
        loss = run()
        loss.backward()
        trainer.step()
        return loss.detach()

    sync = (lambda: None) if device == "cpu" else torch.cuda.synchronize
    return Side(_captured(step) if mode == "graph" else step, sync, torch.cuda.max_memory_allocated)


def _captured(step: Callable[[], Any]) -> Callable[[], Any]:
    """Three real steps on a side stream come first, as a capture needs."""

    def steps() -> Any:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        for _ in range(3):
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                loss = step()
            torch.cuda.synchronize()
            yield loss
        with torch.cuda.graph(graph):
            loss = step()
        while True:
            graph.replay()
            yield loss

    following: Callable[[], Any] = steps().__next__
    return following
