"""Names match through any wrappers, and never stand for the wrong tensor."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsdp_lowbit_state.schema.names import NameIndex

PREFIXES = ["", "module.", "_orig_mod.", "module._orig_mod.", "_forward_module.module."]


@pytest.mark.parametrize("ours", PREFIXES)
@pytest.mark.parametrize("theirs", PREFIXES)
def test_a_part_called_module_is_not_taken_for_a_wrapper(ours, theirs):
    plain = ["fc.weight", "module.fc.weight", "head.bias"]
    matches = NameIndex(ours + name for name in plain).match(theirs + name for name in plain)
    assert matches == {theirs + name: ours + name for name in plain}


def test_wrappers_inside_a_model_and_keys_that_are_no_names():
    index = NameIndex(["layers.0._checkpoint_wrapped_module.weight", "bias"])
    matches = index.match(["module.layers.0._fsdp_wrapped_module.weight", "global_step", 3])
    assert list(matches.values()) == ["layers.0._checkpoint_wrapped_module.weight"]
    assert ("module.bias" in index, "weight" in index, 3 in index) == (True, False, False)


def test_a_name_that_could_be_two_tensors_matches_neither():
    index = NameIndex(["a._orig_mod.w", "a._fsdp_wrapped_module.w", "b"])
    assert index.match(["a.w", "module.b"]) == {"module.b": "b"}


def test_a_name_wins_over_its_alias():
    index = NameIndex(["embed"], aliases={"head": "embed", "other": "absent"})
    assert index.rekey({"module.head": 1, "module.other": 2}) == {"embed": 1}
    assert index.rekey({"embed": 1, "head": 2}) == {"embed": 1}


_names = st.lists(st.sampled_from(["module", "_orig_mod", "a", "b"]), max_size=3).map(
    lambda parts: ".".join([*parts, "weight"])
)


@given(st.sets(_names, max_size=5), st.sets(_names, max_size=5))
def test_no_two_names_are_given_one_tensor(ours, theirs):
    matches = NameIndex(sorted(ours)).match(sorted(theirs))
    assert len(set(matches.values())) == len(matches)
    assert set(matches.values()) <= ours
