"""Pickling over a socket between forked processes, with the contents of arrays in shared memory."""

import mmap
import pickle
import socket
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np
import torch

HEADER_BYTES = 64  # precedes each array and holds its length; it is also the alignment


class PickleChannel:
    """One direction of a connection. Create it before the fork.

    With `shared_bytes`, arrays that fit are not copied through the socket. A received array is then a view of one of
    two alternating buffers, so it is overwritten by the second message after its own.
    """

    def __init__(self, shared_bytes: int) -> None:
        # Anonymous mappings need no /dev/shm, and their pages are allocated on first use.
        self._buffers = cycle([memoryview(mmap.mmap(-1, shared_bytes + HEADER_BYTES)) for _ in range(2)])

    def send_object(self, connection: socket.socket, value: object) -> None:
        buffer = next(self._buffers)
        offset = 0

        def write_to_buffer(contents: pickle.PickleBuffer) -> bool:
            """Return True to have `contents` written to the socket instead."""
            nonlocal offset
            data = np.frombuffer(contents.raw(), np.uint8)
            start = offset + HEADER_BYTES
            if start + len(data) >= len(buffer):
                return True
            buffer[offset:start] = len(data).to_bytes(HEADER_BYTES)
            np.copyto(np.frombuffer(buffer, np.uint8, len(data), start), data)  # NumPy releases the GIL
            offset = _align_offset(start + len(data))
            return False

        with connection.makefile("wb") as stream:
            _TensorPickler(stream, protocol=5, buffer_callback=write_to_buffer).dump(value)

    def receive_object(self, stream: Any) -> Any:
        return pickle.load(stream, buffers=_iterate_arrays(next(self._buffers)))


def _iterate_arrays(buffer: memoryview) -> Iterator[memoryview]:
    offset = 0
    while True:
        start = offset + HEADER_BYTES
        stop = start + int.from_bytes(buffer[offset:start])
        yield buffer[start:stop]
        offset = _align_offset(stop)


def _align_offset(offset: int) -> int:
    return -(-offset // HEADER_BYTES) * HEADER_BYTES


class _TensorPickler(pickle.Pickler):
    """Pickles tensors as NumPy arrays, whose buffers are written directly. torch would make two copies first."""

    def reducer_override(self, value: Any) -> Any:
        return (torch.from_numpy, (value.numpy(),)) if isinstance(value, torch.Tensor) else NotImplemented
