"""The order in which jobs run, what bounds them, and what they leave behind."""

import asyncio
import gc
import sys
import threading
import weakref

import pytest

from callwright.serve import offload as module
from callwright.serve.errors import RequestError
from callwright.serve.offload import blocking_call, offload, work_clock, yield_point


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def started(work, size=0):
    return asyncio.ensure_future(offload(work, size))


@pytest.fixture
def released():
    usual = sys.getswitchinterval(), *gc.get_threshold()
    yield (event := threading.Event())
    event.set()
    asyncio.run(until(lambda: not module._interpreter._jobs))
    assert (sys.getswitchinterval(), *gc.get_threshold()) == pytest.approx(usual)


def test_jobs_take_turns_and_the_cheapest_goes_first(released, monkeypatch):
    monkeypatch.setattr(module, "_OVERDUE_SECONDS", 60)
    monkeypatch.setattr(module, "_SECONDS_PER_BYTE", 60)
    monkeypatch.setattr(module, "_TURN_SECONDS", 0)
    order = []

    def dear():
        order.append("began")
        released.wait(30)
        yield_point()
        order.append("went on")

    async def main():
        jobs = [started(dear, 9)]
        await until(lambda: order)
        jobs += [started(lambda size=size: order.append(size), size) for size in (3, 1, 2)]
        await until(lambda: len(module._turns.waiting) == 3)
        released.set()
        await asyncio.gather(*jobs)

    asyncio.run(main())
    assert order == ["began", 1, 2, 3, "went on"]


def test_the_largest_jobs_run_one_at_a_time_and_smaller_ones_pass_them(released):
    begun = []

    async def main():
        def large():
            return started(lambda: begun.append(1) or released.wait(30), 5 << 20)

        jobs = [large()]
        await until(lambda: begun)
        jobs += [large() for _ in range(3)]
        await until(lambda: len(module._memory.waiting) == 3)
        assert [await offload(lambda: "done", size) for size in (0, 1 << 20)] == ["done"] * 2
        jobs.pop().cancel()
        jobs.pop().cancel()
        await until(lambda: len(module._memory.waiting) == 1)
        assert begun == [1]
        released.set()
        await asyncio.wait(jobs)

    asyncio.run(main())
    assert begun == [1, 1]


@pytest.mark.parametrize(("memory", "most"), [(0, 8), (200 << 20, 2), (9 << 30, 1)])
def test_blocking_calls_are_bounded_and_hold_no_turn(released, memory, most):
    inside = []

    def compile_slowly():
        with blocking_call(memory), blocking_call():
            inside.append(1)
            released.wait(30)

    async def main():
        jobs = [started(compile_slowly) for _ in range(12)]
        await until(lambda: (len(inside), len(module._blocking_calls.waiting)) == (most, 12 - most))
        await asyncio.sleep(3 * module._OVERDUE_SECONDS)
        assert await offload(lambda: len(inside)) == most
        released.set()
        await asyncio.gather(*jobs)

    asyncio.run(main())


def test_an_abandoned_job_stops_at_its_next_yield_point(released):
    reached = []

    def work():
        reached.append("start")
        released.wait(30)
        try:
            yield_point()
        except Exception:
            reached.append("caught")
        reached.append("end")

    async def main():
        job = started(work)
        await until(lambda: reached)
        job.cancel()
        await asyncio.wait([job])
        released.set()
        await until(lambda: not module._interpreter._jobs)

    asyncio.run(main())
    assert reached == ["start"]


def test_waiting_for_others_does_not_count_as_work(released, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def work():
        began = work_clock()
        with blocking_call(1 << 30):
            released.wait(30)
            return work_clock() - began

    async def main():
        jobs = [started(work), started(work)]
        await until(lambda: module._blocking_calls._holders and module._blocking_calls.waiting)
        now[0] = 100
        released.set()
        return sorted(await asyncio.gather(*jobs))

    assert asyncio.run(main()) == [0, 100]


def test_a_refusal_keeps_nothing_of_what_its_job_built():
    built = []

    def work():
        built.append(weakref.ref(value := {"large"}))
        raise RequestError("no") from ValueError(value)

    with pytest.raises(RequestError) as refusal:
        asyncio.run(offload(work))
    assert (str(refusal.value), built[0]()) == ("no", None)
