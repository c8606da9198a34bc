from benchmarks import chaos


async def test_nothing_is_lost_or_doubled_whatever_is_killed_frozen_or_cut_off(project):
    happened = await chaos.torment(project, len(chaos.EVENTS), seed=0)
    assert happened.keys() == set(chaos.EVENTS)
    chaos.verify(project, len(chaos.EVENTS))
