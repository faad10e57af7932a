"""Turns first and last uses of tensors into places in memory."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from eagerdbg.engine.arena import arena_size, plan_arena
from eagerdbg.engine.errors import PlanError
from eagerdbg.engine.shapes import Array, Dims, Shape


class TensorInfo(NamedTuple):
    shape: Shape
    constant: Array | None = None
    use_count: int | None = None


class Parent(NamedTuple):
    id: int
    # Where the child's first element lies. None marks a view whose op decides the layout, such as a transpose.
    coordinates: Dims | None = None


class Descriptor(NamedTuple):
    shape: Shape
    root: int
    offset: int  # In bytes from the start of the root.
    strides: Dims | None  # None when the layout is not the planner's to know.


class Lifetime(NamedTuple):
    start: int
    end: int  # Excluded.
    size: int
    offset: int


@dataclass
class Pools:
    """The memory of one run."""

    constants: dict[int, Array]
    arena: Array
    scratch: Array


class Planner:
    """Call `register`, `prepare`, `allocate` and `release_constants` in that order. Uses come before `allocate`."""

    pools: Pools

    def __init__(self, alignment: int = 64, effort: float = 0.01) -> None:
        self.infos: dict[int, TensorInfo] = {}
        self.descriptors: dict[int, Descriptor] = {}  # Parents before children.
        self.lifetimes: dict[int, Lifetime] = {}  # Of the roots in the arena, on the clock of the uses.
        self.arena_bytes = self.scratch_bytes = 0
        self._alignment, self._effort = alignment, effort
        self._parents: dict[int, Parent] = {}
        self._uses: list[tuple[int, bool]] = []  # (id, whether it is the first use)
        self._finished: set[int] = set()
        self._constants: dict[int, Array] = {}
        self._phase = "register"

    def register(self, id: int, info: TensorInfo) -> None:
        self._expect("register", f"register tensor {id}")
        if id in self.infos:
            raise PlanError(f"tensor {id} is registered twice")
        self.infos[id] = info

    def is_registered(self, id: int) -> bool:
        return id in self.infos

    def set_use_count(self, id: int, count: int) -> None:
        info = self._info(id)
        if info.use_count not in (None, count):
            raise PlanError(f"tensor {id} has {info.use_count} uses, not {count}")
        self.infos[id] = info._replace(use_count=count)

    def notify_first_use(self, id: int) -> None:
        self._uses.append((id, True))

    def notify_last_use(self, id: int) -> None:
        """A tensor without a last use, such as a result, lives to the end."""
        self._uses.append((id, False))

    def reserve_scratch(self, size: int) -> None:
        """Kernels run one at a time, so they share one scratch pool."""
        self.scratch_bytes = max(self.scratch_bytes, size)

    def set_parents(self, parents: Mapping[int, tuple[int, Dims | None]]) -> None:
        self._expect("register", "set parents")
        self._parents = {child: Parent(*parent) for child, parent in parents.items()}

    def is_subtensor_of(self, parent: int, child: int) -> bool:
        known = parent in self.infos and child in self.infos and child in self._parents
        return known and self._parents[child].id == parent

    def are_subtensors_of(self, parent: int, children: Iterable[int]) -> bool:
        return all(self.is_subtensor_of(parent, child) for child in children)

    def prepare(self) -> None:
        self._expect("register", "prepare")
        descriptors: dict[int, Descriptor] = {}
        for id in self.infos:
            lineage: dict[int, None] = {}
            while id not in descriptors:
                if id in lineage:
                    raise PlanError(f"tensor {id} is its own ancestor")
                lineage[id] = None
                if id in self._parents:
                    id = self._parents[id].id
                    self._info(id)
                else:
                    break
            for each in reversed(lineage):
                descriptors[each] = self._describe(each, descriptors)
        self.descriptors, self._phase = descriptors, "allocate"

    def root_of(self, id: int) -> int:
        self._info(id)
        if self._phase == "register":
            raise PlanError(f"cannot find the root of tensor {id} before prepare()")
        return self.descriptors[id].root

    def allocate(self) -> None:
        self._expect("allocate", "allocate")
        spans = self._root_spans()
        buffers = [(start, end, self.infos[root].shape.nbytes) for root, (start, end) in spans.items()]
        offsets = plan_arena(buffers, alignment=self._alignment, effort=self._effort)
        self.lifetimes = {root: Lifetime(*buffer, at) for root, buffer, at in zip(spans, buffers, offsets, strict=True)}
        self.arena_bytes = arena_size(buffers, offsets)
        self._constants = {id: info.constant for id, info in self.infos.items() if info.constant is not None}
        self.pools, self._phase = self.new_pools(), "run"

    def new_pools(self) -> Pools:
        """Memory for one more run at the same time."""
        return Pools(dict(self._constants), self._aligned(self.arena_bytes), self._aligned(self.scratch_bytes))

    def refill_constants(self, pools: Pools) -> None:
        """A run drops each constant from its pool after the last use; this readies the pool for the next run."""
        pools.constants.update(self._constants)

    def mark_finished(self, id: int) -> None:
        """Preparing a kernel has taken all that it needs from this constant."""
        self._finished.add(id)

    def release_constants(self) -> None:
        self._expect("run", "release constants")
        for id in self._finished & self._constants.keys():
            if self.infos[id].use_count in (0, 1):  # Another user may not have prepared.
                del self._constants[id]
                self.pools.constants.pop(id, None)

    def tensor(self, id: int, pools: Pools | None = None) -> Array:
        """The tensor as a view of its pool."""
        self._expect("run", f"view tensor {id}")
        pools = pools or self.pools
        shape, root, offset, strides = self.descriptors[id]
        if strides is None:
            raise PlanError(f"tensor {id} is a view that only its op can make")
        if root in self.lifetimes:
            memory, offset = pools.arena, offset + self.lifetimes[root].offset
        elif root in pools.constants:
            memory = pools.constants[root]
        else:
            raise PlanError(f"the constant {root} has been released")
        return np.ndarray(*shape, memory, offset, strides) if shape.size else np.empty(*shape)

    def _expect(self, phase: str, action: str) -> None:
        if self._phase != phase:
            state = {"register": "before prepare()", "allocate": "after prepare() and before allocate()"}
            raise PlanError(f"cannot {action} {state.get(self._phase, 'after allocate()')}")

    def _info(self, id: int) -> TensorInfo:
        if id not in self.infos:
            raise PlanError(f"tensor {id} is not registered")
        return self.infos[id]

    def _describe(self, id: int, descriptors: Mapping[int, Descriptor]) -> Descriptor:
        info = self.infos[id]
        dims = info.shape.dims
        if id not in self._parents:
            return Descriptor(info.shape, id, 0, _dense_strides(info.shape))
        parent_id, corner = self._parents[id]
        whole, root, offset, strides = descriptors[parent_id]
        if info.constant is not None:
            raise PlanError(f"tensor {id} is a constant, so it cannot be a child of tensor {parent_id}")
        if info.shape.dtype != whole.dtype:
            raise PlanError(f"tensor {id} is {info.shape}, but its parent {parent_id} is {whole}")
        if corner is not None and not _inside(dims, corner, whole.dims):
            raise PlanError(f"tensor {id} of {info.shape} at {corner} is out of bounds in its parent of {whole}")
        if corner is None or strides is None:
            return Descriptor(info.shape, root, offset, None)
        return Descriptor(info.shape, root, offset + sum(map(operator.mul, corner, strides)), strides)

    def _root_spans(self) -> dict[int, tuple[int, int]]:
        """Each root lives from its family's first use to its last. A missing use widens the span, which is safe."""
        firsts: dict[int, int] = {}
        lasts: dict[int, int] = {}
        for time, (id, is_first) in enumerate(self._uses):
            root = self.root_of(id)
            if is_first:
                firsts.setdefault(root, time)
                lasts.setdefault(id, -1)
            else:
                firsts.setdefault(root, 0)
                lasts[id] = time
        forever = len(self._uses) + 1
        ends: dict[int, int] = {}
        for id, time in lasts.items():
            root = self.descriptors[id].root
            ends[root] = max(ends.get(root, 0), forever if time < 0 else time + 1)
        roots = (id for id, each in self.descriptors.items() if each.root == id and self.infos[id].constant is None)
        return {root: (firsts.get(root, 0), ends.get(root, forever)) for root in roots}

    def _aligned(self, size: int) -> Array:
        try:
            memory = np.empty(size + self._alignment, np.uint8)
        except (MemoryError, ValueError):
            raise PlanError(f"there is not enough memory for an arena of {size:,} bytes") from None
        start = -memory.ctypes.data % self._alignment
        return memory[start : start + size]


def _dense_strides(shape: Shape) -> Dims:
    strides = [shape.dtype.itemsize]
    for size in reversed(shape.dims):
        strides.append(strides[-1] * size)
    return tuple(strides[-2::-1])


def _inside(dims: Dims, corner: Dims, whole: Dims) -> bool:
    same_rank = len(dims) == len(corner) == len(whole)
    return same_rank and all(0 <= at <= limit - size for size, at, limit in zip(dims, corner, whole, strict=True))
