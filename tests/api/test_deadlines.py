"""Deadlines, on a pretended clock."""

import math
import random
from dataclasses import dataclass

import pytest
import trio

from clpool.api.deadlines import Deadlines


@dataclass(eq=False)
class Item:
    deadline: float
    expired_at: float | None = None


class Owner:
    def __init__(self, nursery):
        self.living, self.expired = {}, []
        self.deadlines = Deadlines(nursery, self.living, self.expire)

    def add(self, seconds):
        self.living[item := Item(trio.current_time() + seconds)] = None
        if item.deadline < self.deadlines.earliest:
            self.deadlines.add(item.deadline)
        return item

    def expire(self, item):
        del self.living[item]
        item.expired_at = trio.current_time()
        self.expired.append(item)


@pytest.mark.parametrize("seed", range(5))
async def test_each_expires_on_time_unless_it_has_ended(seed, nursery, autojump_clock):
    rng, owner, items = random.Random(seed), Owner(nursery), []
    for _ in range(300):
        items.append(owner.add(rng.choice([0, 1e-5, rng.random(), 10 * rng.random(), math.inf])))
        if rng.random() < 0.4:
            items.remove(ended := rng.choice(list(owner.living)))
            del owner.living[ended]
        if rng.random() < 0.5:
            await trio.sleep(rng.expovariate(20))
    await trio.sleep(11)
    assert set(owner.expired) == {item for item in items if item.deadline < math.inf}
    assert all(0 <= item.expired_at - item.deadline < 1e-3 for item in owner.expired)
    assert trio.lowlevel.current_statistics().seconds_to_next_deadline == math.inf


async def test_of_those_due_together_the_last_expires_first(nursery, autojump_clock):
    owner = Owner(nursery)
    items = [owner.add(1) for _ in range(5)]
    await trio.sleep(2)
    assert owner.expired == items[::-1]


async def test_one_that_is_added_while_another_expires_is_not_missed(nursery, autojump_clock):
    class Retrying(Owner):
        def expire(self, item):
            super().expire(item)
            if len(self.expired) < 3:
                self.add(1)

    owner = Retrying(nursery)
    owner.add(1)
    owner.add(100)
    await trio.sleep(10)
    assert [item.expired_at for item in owner.expired] == [1, 2, 3]


async def test_many_close_deadlines_share_a_few_searches(nursery, autojump_clock):
    owner = Owner(nursery)
    for number in range(5000):
        owner.add(1 + number * 1e-6)
    await trio.sleep(2)
    assert not owner.living
    assert len({item.expired_at for item in owner.expired}) < 20
