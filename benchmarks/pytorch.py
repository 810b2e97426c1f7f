"""A workload in PyTorch: eager, compiled, or compiled and captured whole in a CUDA graph."""

import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.side import Side
from benchmarks.workloads import Workload, weights


class _Residual(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, *layers: Any, shortcut: Any) -> None:
        super().__init__()
        self._body = layers
        for number, layer in enumerate(layers):
            self.add_module(str(number), layer)
        self.shortcut = shortcut or torch.nn.Identity()

    def forward(self, x: Any) -> Any:
        y = x
        for layer in self._body:
            y = layer(y)
        return y + self.shortcut(x)


def make(workload: Workload, mode: str, device: str, precision: str) -> Side:
    half = precision == "bfloat16"
    torch.backends.cudnn.benchmark = True
    # These also set the newer `fp32_precision`. Setting only that one makes `allow_tf32` raise
    # when it is read, and torch.compile reads it.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    net = torch.nn.Sequential(
        *workload.build(SimpleNamespace(**vars(torch.nn), Residual=_Residual))
    )
    start = weights({name: tuple(x.shape) for name, x in net.named_parameters()})
    net.load_state_dict({name: torch.from_numpy(x) for name, x in start.items()}, strict=False)
    net.to(device, memory_format=torch.channels_last).train(workload.trains)
    torch.set_grad_enabled(workload.trains)
    if half and not workload.trains:  # we cast the weights once, and autocast would at every step
        for layer in net.modules():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
                layer.bfloat16()
    images, labels = (torch.from_numpy(x).to(device) for x in workload.batch(device))
    if images.ndim == 4:
        images = images.to(memory_format=torch.channels_last)
    trainer = torch.optim.Adam(net.parameters(), fused=True, capturable=mode == "graph")

    def forward() -> Any:
        with torch.autocast(images.device.type, torch.bfloat16, half, cache_enabled=False):
            logits = net(images)
            return torch.nn.functional.cross_entropy(logits, labels) if workload.trains else logits

    run = forward
    if mode != "eager":
        # Freezing folds batch norm and packs the filters once, as we do. Only the global setting
        # does all of that: `options={"freezing": True}` comes too late for the tracer.
        inductor: Any = importlib.import_module("torch._inductor.config")
        inductor.freezing = not workload.trains
        run = torch.compile(forward)

    def step() -> Any:
        if not workload.trains:
            return run()
        trainer.zero_grad()
        loss = run()
        loss.backward()
        trainer.step()
        return loss.detach()

    sync = (lambda: None) if device == "cpu" else torch.cuda.synchronize
    return Side(_captured(step) if mode == "graph" else step, sync, torch.cuda.max_memory_allocated)


def _captured(step: Callable[[], Any]) -> Callable[[], Any]:
    """The step as a CUDA graph. Three real steps on a side stream come first, as capture needs."""

    def steps() -> Any:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        for _ in range(3):
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                loss = step()
            torch.cuda.synchronize()
            yield loss
        with torch.cuda.graph(graph, stream=side):
            loss = step()
        while True:
            graph.replay()
            yield loss

    next_step: Callable[[], Any] = steps().__next__
    return next_step
