"""Tests of `map_bounded`."""

import asyncio
import itertools

import pytest

from asyncrl.runtime.tasks import map_bounded


async def yield_to_loop(times):
    for _ in range(times):
        await asyncio.sleep(0)


async def double_later_items_sooner(number):
    await yield_to_loop(10 - number)
    return 2 * number


async def fail_if_odd(number):
    await yield_to_loop(1)
    if number % 2:
        raise ValueError(number)
    return number


async def test_results_are_in_the_items_order():
    assert await map_bounded(double_later_items_sooner, range(6), limit=4) == [0, 2, 4, 6, 8, 10]


async def test_streamed_results_are_in_the_items_order_and_are_not_kept():
    streamed = []
    kept = await map_bounded(double_later_items_sooner, range(6), limit=4, on_result=streamed.append)
    assert streamed == [0, 2, 4, 6, 8, 10]
    assert kept == []


async def test_calls_reach_the_limit_and_never_pass_it():
    running = set()

    async def count_running(number):
        running.add(number)
        await yield_to_loop(1 + number % 3)
        count = len(running)
        running.remove(number)
        return count

    assert max(await map_bounded(count_running, range(20), limit=3)) == 3


@pytest.mark.parametrize(("on_result", "expected"), [(None, 20), (lambda result: None, 3)], ids=["kept", "streamed"])
async def test_slow_item_holds_up_later_ones_only_when_results_are_streamed(on_result, expected):
    started = []
    release = asyncio.Event()

    async def block_on_first(number):
        started.append(number)
        if number == 0:
            await release.wait()

    mapping = asyncio.create_task(map_bounded(block_on_first, range(20), limit=3, on_result=on_result))
    await yield_to_loop(100)
    assert len(started) == expected
    release.set()
    await mapping
    assert sorted(started) == list(range(20))


async def test_failed_item_is_reported_and_has_no_result():
    failures = {}
    results = await map_bounded(fail_if_odd, range(5), limit=2, on_error=failures.__setitem__)
    assert results == [0, 2, 4]
    assert {item: error.args for item, error in failures.items()} == {1: (1,), 3: (3,)}


async def test_stream_goes_on_past_a_failed_item():
    streamed = []
    await map_bounded(fail_if_odd, range(7), limit=2, on_error=lambda item, error: None, on_result=streamed.append)
    assert streamed == [0, 2, 4, 6]


async def test_unhandled_failure_cancels_the_other_calls_and_is_raised_as_it_is():
    never = asyncio.Future()

    async def block_or_fail(number):
        if number == 0:
            await never
        raise ValueError(number)

    with pytest.raises(ValueError, match="1"):
        await map_bounded(block_or_fail, range(5), limit=2)
    assert never.cancelled()


async def test_error_handler_can_stop_an_endless_map():
    def give_up(item, error):
        if item > 10:
            raise LookupError("too many failures")

    with pytest.raises(LookupError):
        await map_bounded(fail_if_odd, itertools.count(), limit=2, on_error=give_up)
