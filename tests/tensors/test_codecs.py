"""Properties of the codecs, against the libraries' own encoding and decoding."""

import bitsandbytes.functional as bnb_functional
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torchao.optim.subclass_4bit import OptimState4bit
from torchao.optim.subclass_8bit import OptimState8bit
from torchao.optim.subclass_fp8 import OptimStateFp8

from fsdp_lowbit_state.adapters import Codec, PlainMoment, QuantizedMoment
from fsdp_lowbit_state.schema import algorithms, native
from fsdp_lowbit_state.tensors import moments
from support.old_bitsandbytes import quantize_blockwise
from support.properties import examples


class TorchAO:
    def __init__(self, state_class, block_size):
        self.state_class, self.block_size = state_class, block_size
        self.numel = block_size * 600
        self.small_sizes = st.sampled_from([2 * block_size, 4 * block_size])

    def quantize(self, values, signed):
        """Return our view of the library's encoding, and the library's decoding."""
        sign = () if self.state_class is OptimStateFp8 else (signed,)
        state = self.state_class.zeros(values.shape, *sign, self.block_size, values.device)
        state.copy_(values)
        return native.tensor_moment(state), state.dequantize


class BitsAndBytes:
    def __init__(self, block_size):
        self.block_size = block_size
        self.numel = block_size * 300 + 77  # odd, with a short last block
        self.small_sizes = st.integers(block_size + 1, 3 * block_size)

    def quantize(self, values, signed):
        codebook = bnb_functional.create_dynamic_map(signed).to(values.device)
        ops, size = torch.ops.bitsandbytes, self.block_size
        codes, scales = quantize_blockwise(values, codebook, size)
        state = {"state1": codes, "absmax1": scales, "qmap1": codebook}
        (moment,) = native.bnb_moments(state, algorithms.LION, values.device).values()
        return moment, lambda: ops.dequantize_blockwise(codes, scales, codebook, size, values.dtype)


FORMATS = {
    "ao-8bit": TorchAO(OptimState8bit, 256),
    "ao-8bit-block7": TorchAO(OptimState8bit, 7),
    "ao-4bit": TorchAO(OptimState4bit, 128),
    "ao-4bit-block5": TorchAO(OptimState4bit, 5),
    "ao-fp8": TorchAO(OptimStateFp8, 256),
    "ao-fp8-block4": TorchAO(OptimStateFp8, 4),
    "bnb": BitsAndBytes(256),
    "bnb-block2048": BitsAndBytes(2048),
}


def _per_block(numel, block_size, low, high):
    exponents = torch.empty(numel // block_size + 1).uniform_(low, high)
    return (10**exponents).repeat_interleave(block_size)[:numel]


DISTRIBUTIONS = {
    "normal": lambda n, block: torch.randn(n),
    "heavy-tailed": lambda n, block: torch.randn(n) * (4 * torch.randn(n)).exp(),
    "sparse": lambda n, block: torch.randn(n) * (torch.rand(n) < 1.5 / block),
    "negative": lambda n, block: -torch.rand(n),
    "every-magnitude": lambda n, block: torch.randn(n) * _per_block(n, block, -45, 37),
    "around-the-floor": lambda n, block: torch.randn(n) * _per_block(n, block, -16, -11),
    "nearly-subnormal": lambda n, block: (
        torch.randn(n) * (3 * torch.randn(n)).exp() * _per_block(n, block, -42, -33)
    ),
    "zeros": lambda n, block: torch.zeros(n),
}


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(moments, "CPU_CHUNK", 50_000)
    monkeypatch.setattr(moments, "ACCELERATOR_CHUNK", 50_000)


@pytest.fixture(params=FORMATS)
def library(request):
    return FORMATS[request.param]


@pytest.fixture(params=[True, False], ids=["signed", "unsigned"])
def signed(request):
    return request.param


@pytest.fixture(params=DISTRIBUTIONS)
def samples(request, library, signed, device):
    drawn = []
    for seed in range(3):
        torch.manual_seed(seed)
        values = DISTRIBUTIONS[request.param](library.numel, library.block_size).to(device)
        drawn.append(values if signed else values.abs())
    return drawn


def a_few_blocks(library, signed):
    """Ties, subnormals and extremes, which the distributions above hit only by chance."""
    limit = 2.0**123
    numbers = st.floats(-limit if signed else 0, limit, width=32)
    return arrays("float32", library.small_sizes, elements=numbers).map(torch.tensor)


def check_round_trip(library, signed, values):
    moment, decode = library.quantize(values, signed)
    decoded = moments.to_host(moment, torch.float32)
    assert torch.equal(decoded, decode().cpu())

    target, decode = library.quantize(torch.ones_like(values), signed)
    target.fill(PlainMoment(decoded), keep_positive=not signed)
    assert torch.equal(decode().cpu(), decoded)


def test_decoding_matches_the_library_and_encoding_undoes_it(library, signed, samples):
    for values in samples:
        check_round_trip(library, signed, values)


@pytest.mark.sample
@given(data=st.data())
def test_any_blocks_survive_a_round_trip(library, signed, data):
    check_round_trip(library, signed, data.draw(a_few_blocks(library, signed)))


@pytest.mark.parametrize("name", ["ao-8bit", "ao-4bit", "bnb"])
def test_a_block_with_one_negative_value_gets_its_own_scale_back(name, device):
    library = FORMATS[name]
    torch.manual_seed(0)
    values = torch.zeros(library.numel, device=device)
    values[:: library.block_size].uniform_(-2, -1)
    moment, _ = library.quantize(values, signed=True)
    target, _ = library.quantize(torch.ones_like(values), signed=True)
    target.fill(PlainMoment(moments.to_host(moment, torch.float32)), keep_positive=False)
    assert torch.equal(target.scales, moment.scales)


def check_rounding(library, signed, values):
    moment, decode = library.quantize(values, signed)
    scales = moment.scales.repeat_interleave(library.block_size)[: len(values)].double()
    codebook = torch.tensor(moment.codec.codebook, device=values.device).double()
    codebook = codebook[codebook.isfinite()].unique()
    above = torch.bucketize(values / scales, codebook).clamp(1, len(codebook) - 1)
    step = (codebook[above] - codebook[above - 1]) * scales

    moment.fill(PlainMoment(values.cpu()), keep_positive=not signed)
    assert ((decode().double() - values).abs() <= step * 1.000001 + 2**-149).all()
    if not signed:
        assert (decode()[values > 0] > 0).all()


def test_fresh_values_land_within_one_step(library, signed, samples):
    for values in samples:
        check_rounding(library, signed, values)


@pytest.mark.sample
@given(data=st.data())
def test_any_blocks_land_within_one_step(library, signed, data):
    check_rounding(library, signed, data.draw(a_few_blocks(library, signed)))


def test_the_libraries_own_round_trip_is_not_exact():
    torch.manual_seed(0)
    library = FORMATS["ao-8bit"]
    once = library.quantize(torch.randn(library.numel), signed=True)[1]()
    assert not torch.equal(library.quantize(once, signed=True)[1](), once)


def test_any_range_can_be_read(library):
    torch.manual_seed(0)
    moment, decode = library.quantize(torch.randn(library.numel), signed=True)
    expected, index = decode(), st.integers(0, library.numel)

    @examples(50)
    @given(index, index)
    def check(one_end, other_end):
        start, stop = sorted([one_end, other_end])
        assert torch.equal(moment.read(start, stop), expected[start:stop])

    check()


def test_padding_that_comes_back_as_zero_does_not_hide_the_scale():
    torch.manual_seed(0)
    library = FORMATS["ao-4bit"]
    values = torch.rand(library.numel) * 5e-13
    values[-1] = 0
    moment, decode = library.quantize(values, signed=False)
    before = decode()
    moment.fill(PlainMoment(torch.cat([before[:-1], torch.zeros(1)])), keep_positive=True)
    assert torch.equal(decode(), before)


def test_a_codebook_that_is_finer_than_the_look_up_table():
    torch.manual_seed(0)
    codec = Codec(tuple(torch.linspace(0.9, 1, 256).tolist()), block_size=64)
    codes = torch.randint(256, (100, 64), dtype=torch.uint8)
    codes[:, 0] = 255
    values = codec.decode(codes.view(-1), torch.rand(100), codes.numel())
    assert torch.equal(codec.decode(*codec.encode(values), codes.numel()), values)


def test_bad_descriptions_are_refused():
    with pytest.raises(ValueError, match="16 or 256 entries"):
        Codec((0.0, 1.0), 64)
    codec = Codec(tuple(range(256)), 64)
    with pytest.raises(ValueError, match="do not describe 128 elements"):
        QuantizedMoment(torch.zeros(128, dtype=torch.uint8), torch.zeros(3), codec, [128])
