"""The threads and the progress bar of a command that reads all the tensors of a checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from tqdm import tqdm

from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

Advance = Callable[[int], object]  # moves a progress bar on by a number of elements


def thread_count(tensors: Iterable[SavedTensor]) -> int:
    """How many threads to read with. On small tensors, threads would only compete for the GIL."""
    sizes = [tensor.numel for tensor in tensors]
    return threads.CORES if sum(sizes) > len(sizes) * (1 << 16) else 1


def progress_bar(label: str, tensors: Iterable[SavedTensor], enabled: bool) -> Any:
    """A bar that counts the elements of ``tensors``. It shows only on a terminal."""
    total, hidden = sum(tensor.numel for tensor in tensors), None if enabled else True
    return tqdm(desc=label, total=total, unit="", unit_scale=True, leave=False, disable=hidden)


def chunks(tensor: SavedTensor, advance: Advance) -> Iterator[Tensor]:
    for chunk in tensor.chunks():
        advance(len(chunk))
        yield chunk
