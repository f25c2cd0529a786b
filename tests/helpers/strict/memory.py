"""Where each storage would be, who has read and written it, and when the allocator could reuse it."""

import weakref

from helpers.strict import frames, report
from helpers.strict.streams import Stream, thread

HOST, DEVICE = "host", "device"

registered = {}
"""The length of each range that `cudaHostRegister` has pinned, by its address."""
_blocks = weakref.WeakValueDictionary()
_freed_in_use = []


class Block:
    """The stand-in's record of one storage, which lives as long as that does."""

    def __init__(self, storage):
        self.side = None
        """HOST or DEVICE. It is None for what torch makes inside an operator, which suits either side."""
        self.home = None
        """The stream for which the allocator has made it."""
        self.recorded_streams = set()
        self.is_from_pinned_pool = False
        self.address, self.size = storage.data_ptr(), storage.nbytes()
        self._uses = {}
        _blocks[self.address] = self

    @property
    def is_pinned(self):
        return self.is_from_pinned_pool or any(
            start <= self.address < start + size for start, size in tuple(registered.items())
        )

    def use(self, start, end, timeline, *, writes):
        """Records that the timeline's latest work uses these bytes, and reports any use that may clash."""
        self._uses.setdefault(timeline, {})[start, end, writes] = timeline.clock[timeline], frames.here()
        for other, (first, last, wrote), _, place in self._unordered(timeline):
            if (writes or wrote) and first < end and start < last:
                report.violation("race", f"{_use(writes, timeline)} beside {_use(wrote, other)}", place)

    def _unordered(self, timeline):
        for other, uses in tuple(self._uses.items()):
            if other is not timeline and not timeline.follows(other, other.clock[other]):
                for span, (piece, place) in tuple(uses.items()):
                    if not timeline.follows(other, piece):
                        yield other, span, piece, place

    def __del__(self):
        if self.home and len(self._uses) > 1:
            for other, _, piece, place in self._unordered(self.home):
                is_unsafe = isinstance(other, Stream) and not other.keeps_tensors_alive
                if is_unsafe and other not in self.recorded_streams:
                    _freed_in_use.append((self.home, self.size, other, piece, place))


def _use(writes, timeline):
    return f"{'a write' if writes else 'a read'} on {timeline.name}"


def block_of(tensor):
    storage = tensor.untyped_storage()
    if (block := vars(storage).get("block")) is None:
        block = storage.block = Block(storage)
    return block


def has_data(tensor):
    """Returns False for a meta tensor, for the zeros that take no memory, and for a wrapper of tensors."""
    return not (tensor.is_meta or tensor._python_dispatch or tensor._is_zerotensor())


def side_of(tensor):
    return block_of(tensor).side if has_data(tensor) else None


def allocate(tensor, side, stream=None, *, is_pinned=False):
    """Records where a new tensor is. The allocator may give it any memory that was freed on its `stream`."""
    if has_data(tensor):
        block = block_of(tensor)
        block.side, block.is_from_pinned_pool = side, is_pinned
        if stream and side == DEVICE:
            block.home = stream
            _check_reuse(stream, block.size)
    return tensor


def _check_reuse(stream, size):
    for freed in tuple(_freed_in_use):
        home, room, user, piece, place = freed
        if home is stream:
            if stream.follows(user, piece) or thread.host.follows(user, piece):
                _freed_in_use.remove(freed)
            elif 0 < size <= room:
                _freed_in_use.remove(freed)
                report.violation(
                    "reuse", f"new memory may be what was freed while {user.name} used it", place
                )


def use(tensor, timeline, *, writes, but_for=None):
    """Records a use of a tensor's bytes. `but_for` is a contiguous part of it that is left alone."""
    if has_data(tensor) and tensor.numel():
        if tensor.is_contiguous():
            length = tensor.nbytes
        else:
            last = sum(
                (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            length = (last + 1) * tensor.element_size()
        start = tensor.storage_offset() * tensor.element_size()
        edges = [start, start + length]
        if but_for is not None:
            gap = but_for.storage_offset() * but_for.element_size()
            edges[1:1] = gap, gap + but_for.nbytes
        for first, end in zip(edges[::2], edges[1::2], strict=True):
            if first < end:
                block_of(tensor).use(first, end, timeline, writes=writes)


def read_at(address, length, side, timeline):
    """Records that a kernel on this side reads memory of which it is given only the address."""
    if not length:
        return

    def holds(block):
        return block and block.address <= address and address + length <= block.address + block.size

    block = _blocks.get(address)
    if not holds(block):
        block = next(filter(holds, (reference() for reference in _blocks.valuerefs())), None)
    if block is None:
        report.violation("address", "a kernel reads memory that no living tensor holds")
    elif block.side not in (side, None):
        report.violation("address", f"a kernel on the {side} reads {block.side} memory")
    else:
        block.use(address - block.address, address - block.address + length, timeline, writes=False)
