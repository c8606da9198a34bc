"""Checks which adapter is unloaded to make room for another."""

from hypothesis import given
from hypothesis import strategies as st

from asyncrl.engines.sglang.slots import Slots

VERSIONS = st.sets(st.integers(1, 6))


@given(VERSIONS, VERSIONS, VERSIONS)
def test_only_an_idle_version_is_unloaded_and_a_wanted_one_only_for_room(wanted, resident, in_use):
    slots = Slots(3)
    slots.wanted = wanted
    slots.resident = resident
    slots.users.update(in_use)
    idle = resident - in_use
    unwanted = idle - wanted
    not_newest = idle - {max(wanted, default=0)}
    assert slots.spare() in (unwanted or {None})
    assert slots.spare(crowded=True) in (unwanted or not_newest or {None})
