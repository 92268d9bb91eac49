"""Views of one moment's storage, which convert between formats a chunk at a time."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy
import torch
from torch import Tensor

from fsdp_lowbit_state.codecs import Codec

# Elements per chunk. The CPU is fastest on chunks that stay in its cache. An accelerator needs
# more work per kernel launch, and the chunk bounds the memory that we take from it.
CPU_CHUNK = 1 << 20
ACCELERATOR_CHUNK = 1 << 22
_MAX_BLOCKS = 1 << 18  # encoding also takes memory for each block, which counts if they are tiny


class Moment(ABC):
    """This rank's part of one moment, however it is stored.

    Attributes:
        shape: The shape of the values.
        device: Where reading and filling do their work.
    """

    shape: torch.Size
    device: torch.device

    @abstractmethod
    def read(self, start: int, stop: int) -> Tensor:
        """Return a range of the values in row-major order, possibly as a view of the storage."""

    @abstractmethod
    def fill(self, source: "Moment", *, keep_positive: bool = False) -> None:
        """Overwrite the storage with ``source``'s values.

        With ``keep_positive``, the values are not negative and none may be rounded to zero.
        """

    def chunks(
        self, device: torch.device, codec: Codec | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield ``(start, values)`` in pieces that suit work on ``device`` with ``codec``."""
        size = CPU_CHUNK if self.device.type == device.type == "cpu" else ACCELERATOR_CHUNK
        if codec is not None:
            size = min(max(size // codec.alignment, 1), _MAX_BLOCKS) * codec.alignment
        numel = self.shape.numel()
        for start in range(0, numel, size):
            yield start, self.read(start, min(start + size, numel))


class PlainMoment(Moment):
    """A moment that is stored as an ordinary tensor."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.shape = values.shape
        self.device = values.device

    @functools.cached_property
    def _flat(self) -> Tensor:
        return self.values.reshape(-1)

    def read(self, start: int, stop: int) -> Tensor:
        return self._flat[start:stop]

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        with _writable_flat(self.values) as flat:
            for start, values in source.chunks(self.device):
                if keep_positive and flat.itemsize < values.itemsize and not flat.is_complex():
                    limits = torch.finfo(flat.dtype)
                    values = values.to(self.device)
                    values = values.clamp(min=values.sign().mul_(limits.tiny * limits.eps))
                flat[start : start + len(values)].copy_(values)


class QuantizedMoment(Moment):
    """A moment that is stored as codes and scales.

    Args:
        codes: One-byte elements in any shape. They may be paged, and so look like a CPU tensor.
        scales: One fp32 scale for each block, flat, on the parameter's device.
    """

    def __init__(self, codes: Tensor, scales: Tensor, codec: Codec, shape: Sequence[int]) -> None:
        self.shape = torch.Size(shape)
        numel = self.shape.numel()
        if codes.nbytes != codec.code_bytes(numel) or scales.shape != (codec.block_count(numel),):
            raise ValueError(
                f"{codes.nbytes} bytes of codes and {scales.numel()} scales do not describe "
                f"{numel} elements in blocks of {codec.block_size}"
            )
        self.codes = codes.view(torch.uint8)
        self.scales = scales
        self.codec = codec
        self.device = scales.device

    @functools.cached_property
    def _flat_codes(self) -> Tensor:
        return self.codes.reshape(-1)

    def read(self, start: int, stop: int) -> Tensor:
        first = start - start % self.codec.alignment
        code_bytes, blocks = self.codec.locate(first, stop)
        codes = self._flat_codes[code_bytes].to(self.device)
        return self.codec.decode(codes, self.scales[blocks], stop - first)[start - first :]

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        with _writable_flat(self.codes) as flat:
            if isinstance(source, QuantizedMoment) and source.codec == self.codec:
                flat.copy_(source._flat_codes)
                self.scales.copy_(source.scales)
                return
            for start, values in source.chunks(self.device, self.codec):
                values = values.to(self.device, torch.float32).contiguous()
                codes, scales = self.codec.encode(values, keep_positive=keep_positive)
                code_bytes, blocks = self.codec.locate(start, start + len(values))
                flat[code_bytes].copy_(codes)
                self.scales[blocks].copy_(scales)


def host_zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    # NumPy's zeros cost nothing until they are written, and then come in huge pages, which
    # makes filling a large tensor several times faster than with torch's allocator.
    numpy_dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    return torch.from_numpy(numpy.zeros(shape, numpy_dtype))


def to_host(moment: Moment, dtype: torch.dtype) -> Tensor:
    """Copy a moment's values into a new, contiguous tensor on the host."""
    values = host_zeros(moment.shape, dtype)
    PlainMoment(values).fill(moment)
    return values


@contextlib.contextmanager
def _writable_flat(tensor: Tensor) -> Iterator[Tensor]:
    """Lend out ``tensor`` in row-major order, through the host if it has other strides."""
    if tensor.is_contiguous():
        yield tensor.view(-1)
    else:
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        yield staged.view(-1)
        tensor.copy_(staged)
