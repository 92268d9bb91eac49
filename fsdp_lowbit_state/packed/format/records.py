"""A shard's weights or optimizer state as the arrays of a data file, and back."""

import base64
import functools
import operator
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsdp_lowbit_state.packed.format import values
from fsdp_lowbit_state.packed.format.datafile import DataFile
from fsdp_lowbit_state.storage.files import reading
from fsdp_lowbit_state.tensors.codecs import Codec
from fsdp_lowbit_state.tensors.layout import Box
from fsdp_lowbit_state.tensors.moments import Moment, PlainMoment, QuantizedMoment, ReadOnlyMoment

VALUES = "values"  # the one field of a weight


@dataclass(eq=False)
class Record:
    """What is saved of one shard in one section. Without fields, it says "no state yet"."""

    section: str
    starts: dict[str, int]  # where each tensor's piece begins in the shard
    numel: int
    scalars: dict[str, Any]  # as JSON
    codecs: dict[str, Codec | None]  # for each field, such as a moment
    arrays: dict[str, Tensor]
    boxes: dict[str, list[Box]] | None = None  # of each piece, if the replicas differ
    sources: Mapping[str, Any] | None = None  # see `datafile.write`

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @classmethod
    def of(
        cls,
        section: str,
        starts: dict[str, int],
        numel: int,
        scalars: Any,
        fields: Mapping[str, Moment],
    ) -> "Record":
        record = cls(section, starts, numel, values.to_json(scalars), {}, {})
        for name, moment in fields.items():
            moment = moment.packed()
            record.codecs[name] = codec_of(moment)
            record.arrays |= arrays_of(_key(section, starts, name), moment)
        return record


def codec_of(moment: Moment) -> Codec | None:
    return moment.codec if isinstance(moment, QuantizedMoment) else None


def arrays_of(key: str, moment: Moment) -> dict[str, Tensor]:
    """The storage of a moment under the keys that it has in a file, if it is of a known kind."""
    if isinstance(moment, QuantizedMoment):
        return {f"{key}/codes": moment.codes, f"{key}/scales": moment.scales}
    return {key: moment.values.detach()} if isinstance(moment, PlainMoment) else {}


def metadata(records: Sequence[Record]) -> dict[str, Any]:
    """What a file's header says of its records."""
    codecs: dict[Codec, int] = {}
    described = [
        {
            "section": record.section,
            "starts": record.starts,
            "numel": record.numel,
            "scalars": record.scalars,
            "fields": {
                k: c and codecs.setdefault(c, len(codecs)) for k, c in record.codecs.items()
            },
        }
        | ({"boxes": _boxes_to_json(record.boxes)} if record.boxes else {})
        for record in records
    ]
    return {"records": described, "codecs": [_codec_to_json(codec) for codec in codecs]}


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


@dataclass(eq=False)
class StoredRecord:
    file: DataFile
    starts: dict[str, int]
    numel: int
    scalars: dict[str, Any]
    fields: dict[str, StoredMoment]
    boxes: dict[str, list[Box]]

    @property
    def step(self) -> float:
        return float(self.scalars.get("step") or 0)

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        return {name: moment.dtype for name, moment in self.fields.items()}


def stored_records(file: DataFile) -> dict[tuple[str, str], StoredRecord]:
    """The records of a file, by section and by each tensor that they have a piece of."""
    found: dict[tuple[str, str], StoredRecord] = {}
    with reading(file.path):
        codecs = [_codec_from_json(**codec) for codec in file.metadata["codecs"]]
        for described in file.metadata["records"]:
            section, starts, numel = (described[key] for key in ("section", "starts", "numel"))
            if not all(type(n) is int and 0 <= n <= numel for n in (numel, *starts.values())):
                raise ValueError(f"the pieces of {list(starts)} lie outside their shard")
            fields = {
                name: StoredMoment(
                    file, _key(section, starts, name), numel, None if i is None else codecs[i]
                )
                for name, i in described["fields"].items()
            }
            scalars = {**values.from_json(described["scalars"])}
            boxes = _boxes_from_json(described.get("boxes", {}))
            record = StoredRecord(file, starts, numel, scalars, fields, boxes)
            found |= {(section, name): record for name in starts}
    return found


def _key(section: str, starts: Mapping[str, int], field: str) -> str:
    return f"{section}/{next(iter(starts))}/{field}"


def _boxes_to_json(boxes: Mapping[str, list[Box]]) -> dict[str, Any]:
    return {
        name: [[[side.start, side.stop] for side in box] for box in own]
        for name, own in boxes.items()
    }


def _boxes_from_json(boxes: Mapping[str, Any]) -> dict[str, list[Box]]:
    return {
        name: [tuple(range(start, stop) for start, stop in box) for box in own]
        for name, own in boxes.items()
    }


def _codec_to_json(codec: Codec) -> dict[str, Any]:
    codebook = base64.b64encode(struct.pack(f"<{len(codec.codebook)}d", *codec.codebook))
    return vars(codec) | {"codebook": codebook.decode()}


@functools.lru_cache(maxsize=32)
def _codec_from_json(codebook: str, block_size: int, min_scale: float) -> Codec:
    entries = struct.iter_unpack("<d", base64.b64decode(codebook))
    return Codec(tuple(entry for (entry,) in entries), operator.index(block_size), float(min_scale))
