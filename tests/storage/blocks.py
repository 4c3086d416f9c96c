"""A file of checked blocks, as a shard is to the store."""

import random
import time
import zlib

from streamds.storage import Range, Retry, Store

BLOCK = 40_000
CONTENTS = random.Random(0).randbytes(40 * BLOCK)
QUICK = Retry(deadline=30, stall=0.25, backoff=0.001)
UNRACED = Retry(stall=600, backoff=0.001)  # For tests that count requests.


def block(number, name="shard"):
    start, stop = number * BLOCK, (number + 1) * BLOCK
    crc = zlib.crc32(CONTENTS[start:stop])
    return Range(name, start, stop, lambda data: zlib.crc32(data) == crc, key=str(crc))


def expected(numbers):
    return [CONTENTS[number * BLOCK : (number + 1) * BLOCK] for number in numbers]


def read(store, numbers):
    return [bytes(view) for view in store.read_ranges([block(number) for number in numbers])]


def stocked(remote, retry=UNRACED, **options):
    """A store behind the proxy, holding the file."""
    Store(remote.home, storage_options=remote.home_options).write("shard", CONTENTS)
    return Store(remote.url, storage_options=remote.options, retry=retry, **options)


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False
