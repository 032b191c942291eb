"""Finds in Triton's interpreter what only a GPU would punish: stray addresses, and accesses that nothing orders.

The interpreter runs programs in turn and each one's threads in step, so races give right answers. Here every access is
stamped with an epoch, which a barrier or a new program advances. Two accesses to one address are ordered only if they
belong to one program and to different epochs. Otherwise both must be reads, or both atomic.
"""

import dataclasses

import numpy as np
import torch
from triton.runtime import interpreter

READ, WRITE, ATOMIC = "read", "write", "atomic"


class _Buffer:
    def __init__(self, tensor):
        assert tensor.is_contiguous(), "a kernel was given a strided tensor"
        self.begin, self.item, self.length = tensor.data_ptr(), tensor.element_size(), tensor.numel()
        self.end, self.stamps = self.begin + self.item * self.length, {}


class Sanitizer:
    def install(self, monkeypatch):
        def before(owner, name, hook):
            original = getattr(owner, name)

            def hooked(this, *args, **options):
                hook(*args)
                return original(this, *args, **options)

            monkeypatch.setattr(owner, name, hooked)

        builder = interpreter.InterpreterBuilder
        before(interpreter.GridExecutor, "__call__", self._start_launch)
        before(builder, "set_grid_idx", self._start_program)
        before(builder, "create_barrier", self._pass_barrier)
        before(builder, "create_masked_load", lambda pointers, mask, *_: self._access(READ, pointers, mask))
        before(builder, "create_masked_store", lambda pointers, _, mask, *__: self._access(WRITE, pointers, mask))
        before(builder, "create_atomic_rmw", lambda _, pointers, __, mask, *___: self._access(ATOMIC, pointers, mask))

        # The interpreter prepares the language again for each call of a helper.
        patch_language = interpreter._patch_lang

        def patch_once(function):
            if function.__module__ not in self._patched:
                self._patched.add(function.__module__)
                return patch_language(function)
            return None

        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        # It also computes checks for overflow, which it then ignores.
        options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
        monkeypatch.setattr(interpreter.interpreter_builder, "options", options)

    def _start_launch(self, *arguments):
        self._buffers = [_Buffer(argument) for argument in arguments if torch.is_tensor(argument)]
        self._epoch, self._patched = 0, set()

    def _start_program(self, *_):
        self._epoch = self._program_start = self._epoch + 1

    def _pass_barrier(self):
        self._epoch += 1

    def _access(self, kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        if len(addresses) == 0:
            return
        low, high = addresses.min(), addresses.max()
        buffer = next((found for found in self._buffers if found.begin <= low and high < found.end), None)
        assert buffer, f"a {kind} lies outside the kernel's tensors"
        places = (addresses - buffer.begin) // buffer.item
        assert kind != WRITE or len(np.unique(places)) == len(places), "two threads write one address"
        for other, (first, last) in buffer.stamps.items():
            if other != kind or kind == WRITE:
                earliest = first[places]
                assert not ((earliest > 0) & (earliest < self._program_start)).any(), (
                    f"a {kind} races with another program's {other}"
                )
                assert not (last[places] == self._epoch).any(), f"a {kind} follows a {other} with no barrier"
        if kind not in buffer.stamps:
            buffer.stamps[kind] = np.zeros((2, buffer.length), np.int32)
        first, last = buffer.stamps[kind]
        first[places[first[places] == 0]] = last[places] = self._epoch
