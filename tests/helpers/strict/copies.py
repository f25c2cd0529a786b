"""Copies between host and device.

One engine makes all copies to the host, in the order in which they are queued, whatever their streams. So a
blocking read such as `item` waits behind those of other streams too, while the device has nothing to do.
"""

from helpers.strict import frames, memory, report, streams
from helpers.strict.memory import HOST
from helpers.strict.streams import current_stream, thread

_to_host = []


def copy(target, source, *, non_blocking):
    """Records a copy within one side or between the two."""
    sides = memory.side_of(target), memory.side_of(source)
    stream = current_stream()
    if memory.DEVICE in sides and HOST in sides:
        _cross(target, source, stream, non_blocking)
    else:
        _record(target, source, thread.host if HOST in sides else stream)


def _record(target, source, timeline):
    timeline.start_work()
    memory.use(source, timeline, writes=False)
    memory.use(target, timeline, writes=True)


def _cross(target, source, stream, non_blocking):
    _record(target, source, stream)
    to_host = memory.side_of(target) == HOST
    is_pinned = memory.block_of(target if to_host else source).is_pinned
    if is_pinned:
        report.count(f"pinned bytes to {memory.side_of(target)}", target.nbytes)
    elif non_blocking and target.numel():
        report.violation("pageable", "a non_blocking copy with host memory that is not pinned")
    if stream is not streams.DEFAULT:
        report.count("bytes on a side stream", target.nbytes)
    if non_blocking and is_pinned:
        if to_host:
            _to_host.append((stream, stream.clock[stream], target.nbytes))
    elif not to_host:
        report.count("waits")
        stream.synchronize()
    else:
        blocking_read(stream)
    if to_host and not thread.is_main:
        # With other timing, any read of the main thread could have come just after this copy was queued.
        report.note_read_behind(_bytes_queued(streams.DEFAULT) or target.nbytes)


def _bytes_queued(reader):
    """Returns the size of the unfinished copies to the host, but for those that `reader` waits for anyway."""
    _to_host[:] = [queued for queued in _to_host if not streams.is_finished(*queued[:2])]
    return sum(size for stream, piece, size in tuple(_to_host) if not reader.follows(stream, piece))


def blocking_read(stream):
    """Makes this thread wait for a copy to the host at the end of the stream."""
    if frames.here().is_kernel:
        return
    if thread.is_main:
        report.count("waits")
        report.note_read_behind(_bytes_queued(stream))
    stream.synchronize()
