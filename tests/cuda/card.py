"""The double's GPU, as a test sets and watches it."""

import ctypes
import fcntl
import mmap
import struct
from enum import IntEnum
from pathlib import Path

MIB = 1 << 20


class Fault(IntEnum):
    """Each strikes one backend, once."""

    NONE = 0
    # Every later allocation of that backend's is refused.
    OUT_OF_MEMORY = 1
    # Error 700, which every later call gives too.
    ILLEGAL_ADDRESS = 2
    ENDLESS_KERNEL = 3
    PRODUCT_NOT_SUPPORTED = 4


class Holder(ctypes.Structure):
    """A process with a context: all that it has of the card, and what its tensors use of that."""

    _fields_ = [(name, ctypes.c_int64) for name in ("pid", "bytes", "tensor_bytes")]


class Card(ctypes.Structure):
    """As in double/double.h."""

    _fields_ = [
        ("total_bytes", ctypes.c_int64),
        ("driver_version", ctypes.c_int64),
        ("pool_step_bytes", ctypes.c_int64),
        ("neighbour_bytes", ctypes.c_int64),
        # What each kernel that cuBLAS loads from now on takes.
        ("cublas_kernel_bytes", ctypes.c_int64),
        # Every allocation is refused until the stream has been synchronized.
        ("needs_synchronize", ctypes.c_int64),
        ("fault", ctypes.c_int64),
        ("launches_before_fault", ctypes.c_int64),
        ("most_holders", ctypes.c_int64),
        # The most that any one process has had.
        ("peak_bytes", ctypes.c_int64),
        ("refusals", ctypes.c_int64),
        ("copies_to_host", ctypes.c_int64),
        ("slots", Holder * 16),
    ]

    @classmethod
    def create(cls, folder: Path):
        new = cls(total_bytes=24576 * MIB, driver_version=13000, pool_step_bytes=32 * MIB)
        (folder / "card").write_bytes(new)
        return cls.open(folder)

    @classmethod
    def open(cls, folder: Path):
        with (folder / "card").open("r+b") as file:
            card = cls.from_buffer(mmap.mmap(file.fileno(), 0))
        card.folder = folder
        return card

    def inject(self, fault: Fault, after_launches: int = 0):
        self.launches_before_fault = after_launches
        self.fault = fault

    def holders(self) -> list[Holder]:
        with (self.folder / "card").open("rb") as file:

            def is_locked(slot):
                query = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, slot, 1, 0)
                return (
                    struct.unpack_from("h", fcntl.fcntl(file, fcntl.F_OFD_GETLK, query))[0] != fcntl.F_UNLCK
                )

            return [holder for slot, holder in enumerate(self.slots) if is_locked(slot)]

    def violations(self) -> str:
        file = self.folder / "violations"
        return file.read_text() if file.exists() else ""
