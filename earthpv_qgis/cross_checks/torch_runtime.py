"""PyTorch utilities: device selection, seeding, the optimisation loop and state dicts."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from threading import RLock
from typing import TypeVar

import torch
from numpy.typing import ArrayLike

from ..core.arrays import Array
from ..core.progress import Progress

Network = TypeVar("Network", bound=torch.nn.Module)


def _select_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    if torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cpu")


DEVICE = _select_device()
_GENERATOR_LOCK = RLock()


@contextmanager
def use_seed(seed: int, progress: Progress) -> Iterator[None]:
    """Seed PyTorch's process-wide random generator, and lock it for the duration."""
    while not _GENERATOR_LOCK.acquire(timeout=0.1):
        progress.check_cancelled()
    try:
        torch.manual_seed(seed)
        yield
    finally:
        _GENERATOR_LOCK.release()


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit PyTorch to one thread, which is faster for a tiny network on a busy machine."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def to_tensor(values: ArrayLike) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.float32).to(DEVICE)


def minimise_loss(
    compute_loss: Callable[[], torch.Tensor],
    parameters: Iterable[torch.Tensor],
    steps: int,
    learning_rate: float,
    progress: Progress,
    weight_decay: float = 0.05,
) -> None:
    """Run `steps` iterations of AdamW on a one-cycle schedule that peaks at `learning_rate`."""
    optimiser = torch.optim.AdamW(parameters, weight_decay=weight_decay, foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, learning_rate, total_steps=steps + 1)
    for step in range(steps):
        progress.report(step / steps)
        optimiser.zero_grad()
        compute_loss().backward()
        optimiser.step()
        schedule.step()


def orient_images(images: torch.Tensor, orientation: int) -> torch.Tensor:
    """Apply one of the eight rotations and reflections, selected by `orientation` modulo 8."""
    if orientation % 8 >= 4:
        images = images.flip(-1)
    return images.rot90(orientation % 4, (-2, -1))


def get_weights(network: torch.nn.Module) -> dict[str, Array]:
    return {name: v.cpu().contiguous().numpy() for name, v in network.state_dict().items()}


def load_weights(network: Network, weights: dict[str, Array]) -> Network:
    network.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    return network.to(DEVICE).eval()
