"""The caching allocator of dynamic runs."""

from collections import Counter
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from npulab.runtime.dynamic.cache import Cache

OWN, OTHER = 0, 1
NOTHING = Counter()


def cache():
    return Cache(OWN, lambda size: None)


def use_and_free(own, stream):
    lease = own.take(512, NOTHING)
    lease.uses[stream] = 7


def test_a_block_is_reused_at_once_on_its_own_stream():
    own = cache()
    use_and_free(own, OWN)
    assert (own.take(512, NOTHING).offset, own.size) == (0, 512)


def test_a_block_that_another_stream_used_waits_until_that_use_is_ordered():
    own = cache()
    use_and_free(own, OTHER)
    too_early = own.take(512, Counter({OTHER: 6}))
    assert (too_early.offset, own.take(512, Counter({OTHER: 7})).offset) == (512, 0)


def test_a_tensor_that_keeps_growing_takes_a_few_times_its_size_and_not_the_sum():
    own, held = cache(), None
    for size in range(1, 1001):
        held = own.take(size, NOTHING)
    assert held.size == 1000
    assert own.size < 3000


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 20))))
def test_leases_never_overlap_and_all_comes_back_in_one_piece(requests):
    own, slots = cache(), {}
    for slot, size in requests:
        slots[slot] = own.take(size, NOTHING)
        spans = sorted((lease.offset, lease.offset + lease.size) for lease in slots.values() if lease.size)
        assert all(end <= start for (_, end), (start, _) in pairwise([*spans, (own.size, None)]))
    slots.clear()
    size = own.size
    assert (own.leased, own.take(size, NOTHING).offset, own.size) == (0, 0, size)
