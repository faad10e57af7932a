"""Evaluation order, scopes, lifetimes and errors, on arrays and on plain objects."""

import asyncio
import collections
import dataclasses
import enum
import gc
import inspect
import logging
import pickle
import sys
import threading
import traceback
import typing
import warnings

import numpy as np

a = np.arange(6.0)


def say(label, value):
    print("evaluating", label)
    return value


say("container", a)[say("key", slice(1, 3))] = say("value", 7)
say("container", a)[say("key", 0)] += say("value", 1)
say("f", np.clip)(*say("star", [a]), say("low", 1), **say("rest", {"a_max": 5}))
say("f", print)(*(say(i, i) for i in range(2)), say("after", 2), sep=say("sep", "-"))
a[0], (a[1], b), *c = say("tuple", (a[5], (a[4], 2), 3, 4))
a[2] = a[3] = d = say("chain", 9)
for a[4] in (1.0, 2.0):
    pass
print(a, b, c, d, 1 < say("middle", a[0]) < 9, say("left", 0) and say("right", a + 1), f"{a[0]=:>{b + 6}.1f}")


class Loud:
    def __init__(self, name):
        self.name, self.__hidden = name, np.ones(2)
        self.__hidden *= 2

    def __del__(self):
        print("freed", self.name)

    def __add__(self, other):
        return Loud(self.name + "+")

    def __getitem__(self, key):
        return key

    def method(self, x):
        return x


print(Loud("temporary").method(a).sum(), (Loud("left") + a).name, Loud("keys")[1:2, ..., a[0]])


class Proxy:
    def __getattribute__(self, name):
        print("looked up", name)
        return object.__getattribute__(self, name)

    def __call__(self, x):
        return self

    def __radd__(self, other):
        return "radd"

    __array_ufunc__ = None


print(a + Proxy()(a))


class Child(Loud):
    table: typing.ClassVar = [a[i] * 2 for i in range(2)]
    table[0] += 1

    def __init__(self):
        super().__init__("child")
        x = a * 2
        print(sorted(locals()), eval("x.sum()"), inspect.currentframe().f_lineno, __class__.table)


class Colour(enum.Enum):
    RED = int(a[0]) + 1


@dataclasses.dataclass
class Point:
    x: list[float] | None = None


Child()
Pair = collections.namedtuple("Pair", "x y")
print(list(Colour), Point.__annotations__, pickle.loads(pickle.dumps(Pair(a, Point()))), sorted(globals())[:60])


def echo():
    total = a + (yield a[0]) * np.add((yield 1), 1)
    total[(yield 2)] += yield 3
    return total


first, second = echo(), echo()
print(next(first), next(second), first.send(2), second.send(3), first.send(4), first.send(0), second.send(1))
try:
    first.send(5)
except StopIteration as stop:
    print(stop.value)


async def later(x):
    await asyncio.sleep(0)
    return x


async def both():
    async def one(n):
        return a * await later(n) + np.sum(await later(a))

    return await asyncio.gather(one(1), one(2))


print(asyncio.run(both()), [y for x in a if (y := x * 2) > 4], y)
match a.shape, a[0] + 1:
    case ((n,), first) if first > -1:
        print(n, first)

failing = [
    lambda: a + np.ones(4),
    lambda: a[9],
    lambda: np.linalg.inv(np.zeros((2, 2))),
    lambda: np.sum(*5),
    lambda: np.sum(a, axis=0, **{"axis": 0}),
    lambda: a.nothing(1),
    lambda: next(iter(a[:0])),
    lambda: (a
             .copy()
             .reshape(4,
                      4)
             .T),
    lambda: (1
             + a[0]
             + None),
]  # fmt: skip


def store():
    a[:2] = a


def augment():
    integers = np.arange(3)
    integers[:] /= 2


def attribute():
    a.size += 1


for function in [*failing, store, augment, attribute]:
    try:
        function()
    except Exception:
        print(traceback.format_exc().partition("\n")[2])

for _ in range(2):
    np.log(
        a * 0
    )  # fmt: skip
    a[:1] = np.array([1j])
    np.mean(a[:0])
    warnings.warn("of the caller", stacklevel=1)
with np.errstate(all="raise"):
    print(np.full(3, 1e200) * 1, np.float64("inf") + 1)
logging.basicConfig(format="%(funcName)s %(lineno)d %(message)s", stream=sys.stdout)
logging.warning("%s", a[0])

grown = np.zeros(2) + 1
grown.resize(4)
large = np.ones((300, 300))
print(grown, sys.getrefcount(grown), (large.T * 2 + large).flags.f_contiguous, type(large + 1), gc.isenabled())


def depth(n):
    return 0 if n == 0 else 1 + depth(n - 1)


sys.setrecursionlimit(60_000)
print(depth(50_000) if sys.version_info >= (3, 11) else "")
sys.setrecursionlimit(200)


def endless(x):
    return endless(x + 1)


try:
    endless(a)
except RecursionError:
    sys.setrecursionlimit(1000)

sums = {}
threads = [
    threading.Thread(target=lambda k=k: sums.update({k: sum((a * k + i).sum() for i in range(300))})) for k in range(3)
]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(sorted(sums.items()))
odd = [np.array(["x"]), np.zeros(2, "f4,i4"), np.array([None]), np.zeros((0, 2)), np.ones(2, ">f4"), np.ones(2, "g")]
print([(each[:1].copy(), each == each) for each in odd], np.matrix([[1.0]]) * 2, np.ones(2, complex) * 1j, a[0] ** 0.5)
print(np.broadcast_to(a, (10**9, 6)).shape, np.datetime64("2020") + 1, np.frombuffer(b"12345678"), np.True_ & True)
a @ np.ones(5)
