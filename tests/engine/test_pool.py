import tracemalloc

from stoker.engine.cache.pool import PagePool

KEY = (0, b"digest")


def test_blank_pages_go_first_then_unused_ones_in_order_and_cached_ones_last():
    pool = PagePool(5)
    cached, blank, _ = (pool.allocate() for _ in range(3))
    pool.publish(cached, KEY)
    pool.release(cached)
    pool.release(blank)
    assert [pool.allocate() for _ in range(3)] == [blank, 3, 4]
    assert pool.has(KEY)
    assert pool.allocate() == cached
    assert not pool.has(KEY)


def test_a_shared_page_is_free_only_when_all_have_released_it():
    pool = PagePool(1)
    pool.publish(pool.allocate(), KEY)
    page = pool.share(KEY)
    pool.release(page)
    assert pool.num_free == 0
    pool.release(page)
    assert pool.num_free == 1


def test_a_second_copy_of_a_cached_page_takes_no_more_memory():
    pool = PagePool(10)
    for _ in range(5):
        page = pool.allocate()
        pool.publish(page, KEY)
        pool.release(page)
        assert page < 2


def test_a_huge_pool_costs_nothing_to_make():
    tracemalloc.start()
    pool = PagePool(10**7)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert pool.num_free == 10**7
    assert peak_bytes < 1 << 20
