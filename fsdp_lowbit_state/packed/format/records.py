"""Records: what a data file stores of one shard's weights, or of one shard's optimizer state."""

import base64
import functools
import operator
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_lowbit_state.packed.format import values
from fsdp_lowbit_state.packed.format.datafile import DataFile
from fsdp_lowbit_state.storage.files import reading
from fsdp_lowbit_state.tensors.codecs import Codec
from fsdp_lowbit_state.tensors.layout import Box
from fsdp_lowbit_state.tensors.moments import Moment, PlainMoment, QuantizedMoment, ReadOnlyMoment

VALUES = "values"  # the only field of a weight's record
Fields = Mapping[str, Moment]


class Record:
    """A record that is about to be written. Without fields or scalars, it means "no state yet".

    Args:
        starts: For each named tensor, the element of the shard at which its piece begins.
        fields: The weights or the moments, each of which has ``numel`` elements.
    """

    def __init__(
        self, section: str, starts: dict[str, int], numel: int, scalars: Any, fields: Fields
    ) -> None:
        self.section, self.starts, self.numel = section, starts, numel
        self.scalars = values.to_json(scalars)
        self.codecs: dict[str, Codec | None] = {}  # by field
        self.arrays: dict[str, Tensor] = {}  # by key in the file
        self.boxes: dict[str, list[Box]] = {}  # of each piece, only if the replicas differ
        self.sources: dict[str, Callable[[], Iterable[Tensor]]] = {}  # see `datafile.write`
        for name, moment in fields.items():
            self.codecs[name], arrays = stored_form(moment.packed(), _key(section, starts, name))
            self.arrays |= arrays


def stored_form(moment: Moment, key: str = "") -> tuple[Codec | None, dict[str, Tensor]]:
    """The codec, and the tensors by their keys in a file. Empty unless plain or quantized."""
    if isinstance(moment, QuantizedMoment):
        return moment.codec, {f"{key}/codes": moment.codes, f"{key}/scales": moment.scales}
    return None, {key: moment.values.detach()} if isinstance(moment, PlainMoment) else {}


def metadata(records: Sequence[Record]) -> dict[str, Any]:
    """Describe a file's records for its header."""
    codecs = dict.fromkeys(codec for record in records for codec in record.codecs.values() if codec)
    indices = {codec: index for index, codec in enumerate(codecs)}

    def describe(record: Record) -> dict[str, Any]:
        described = {key: vars(record)[key] for key in ("section", "starts", "numel", "scalars")}
        described["fields"] = {name: c and indices[c] for name, c in record.codecs.items()}
        if record.boxes:
            described["boxes"] = {
                name: [[[side.start, side.stop] for side in box] for box in boxes]
                for name, boxes in record.boxes.items()
            }
        return described

    return {"records": list(map(describe, records)), "codecs": list(map(_codec_to_json, codecs))}


class StoredMoment(ReadOnlyMoment):
    """One field of a record, still in its file."""

    def __init__(self, file: DataFile, key: str, numel: int, codec: Codec | None) -> None:
        self.file, self.key, self.codec = file, key, codec
        self.shape = torch.Size([numel])
        if codec is None:
            self.dtype = file.arrays[key].dtype
            self.arrays = {key: (self.dtype, numel)}
        else:
            self.dtype = torch.float32
            self.arrays = {
                f"{key}/codes": (torch.uint8, codec.code_bytes(numel)),
                f"{key}/scales": (torch.float32, codec.block_count(numel)),
            }
        if any(file.arrays[key][:2] != expected for key, expected in self.arrays.items()):
            raise ValueError(f"{key!r} does not have {numel} elements")

    def read(self, start: int, stop: int) -> Tensor:
        def fetch(*parts: slice) -> list[Tensor]:
            arrays = zip(self.arrays, parts, strict=True)
            return [self.file.read(key, part.start, part.stop) for key, part in arrays]

        if self.codec is None:
            return self.file.read(self.key, start, stop)
        return self.codec.decode_range(fetch, start, stop)


class StoredRecord:
    """A `Record` as a file's header describes it. The fields are read on demand."""

    def __init__(self, file: DataFile, described: dict[str, Any], codecs: Sequence[Codec]) -> None:
        section, starts, numel = (described[key] for key in ("section", "starts", "numel"))
        if not all(type(n) is int and 0 <= n <= numel for n in (numel, *starts.values())):
            raise ValueError(f"the pieces of {list(starts)} lie outside their shard")
        self.section, self.starts, self.numel = str(section), starts, numel
        self.scalars: dict[str, Any] = {**values.from_json(described["scalars"])}
        self.fields: dict[str, StoredMoment] = {}
        for name, index in described["fields"].items():
            codec = None if index is None else codecs[index]
            self.fields[name] = StoredMoment(file, _key(section, starts, name), numel, codec)
        self.dtypes = {name: moment.dtype for name, moment in self.fields.items()}
        self.boxes: dict[str, list[Box]] = {
            name: [tuple(range(start, stop) for start, stop in box) for box in boxes]
            for name, boxes in described.get("boxes", {}).items()
        }

    @property
    def step(self) -> float:
        return float(self.scalars.get("step") or 0)


def stored_records(file: DataFile) -> list[StoredRecord]:
    with reading(file.path):
        codecs = [
            _codec_from_json(codec["codebook"], codec["block_size"], codec["min_scale"])
            for codec in file.metadata["codecs"]
        ]
        return [StoredRecord(file, described, codecs) for described in file.metadata["records"]]


def _key(section: str, starts: Mapping[str, int], field: str) -> str:
    return f"{section}/{next(iter(starts))}/{field}"


def _codec_to_json(codec: Codec) -> dict[str, Any]:
    codebook = base64.b64encode(struct.pack(f"<{len(codec.codebook)}d", *codec.codebook))
    return vars(codec) | {"codebook": codebook.decode()}


@functools.lru_cache(maxsize=32)
def _codec_from_json(codebook: str, block_size: int, min_scale: float) -> Codec:
    entries = struct.iter_unpack("<d", base64.b64decode(codebook))
    return Codec(tuple(entry for (entry,) in entries), operator.index(block_size), float(min_scale))
