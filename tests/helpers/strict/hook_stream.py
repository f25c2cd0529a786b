"""The side stream on which core 0.19 runs the hooks of parameters.

Its DDP is built on a side stream, and autograd runs each parameter's `AccumulateGrad` node, hooks included,
on the stream on which the node was made. That stream waits for the gradient, and the caller of `backward`
waits for that stream only at the end.
"""

import torch

from helpers.strict import report, streams


class _HookStream(streams.Stream):
    keeps_tensors_alive = True


class _Engine:
    def __init__(self, engine, stream):
        self._engine, self._stream = engine, stream

    def run_backward(self, *args, **kwargs):
        try:
            return self._engine.run_backward(*args, **kwargs)
        finally:
            streams.current_stream().wait_stream(self._stream)

    def __getattr__(self, name):
        return getattr(self._engine, name)


def install():
    stream = _HookStream(name="the stream of the parameters' hooks")

    def implied_stream():
        if not isinstance(torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad):
            return streams.DEFAULT
        report.count("work in hooks on a side stream")
        stream.wait_stream(streams.DEFAULT)
        return stream

    streams.implied_stream = implied_stream
    variable = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine, stream)
