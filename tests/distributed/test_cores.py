import pytest

from stoker.distributed.mp import assign_cpus


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """Cores 0 to 7 alternate between two nodes, and CPU `n + 8` is core `n`'s second thread."""
    for cpu in range(16):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(16)), raising=False)
    return tmp_path


EVEN, ODD = set(range(0, 16, 2)), set(range(1, 16, 2))


@pytest.mark.parametrize(
    ("ranks", "threads", "expected"),
    [
        (2, 4, [EVEN, ODD]),
        (4, 2, [{0, 2, 8, 10}, {4, 6, 12, 14}, {1, 3, 9, 11}, {5, 7, 13, 15}]),
        (4, 1, [EVEN, EVEN, ODD, ODD]),
        (1, 8, [None]),
        (2, 5, [None, None]),
    ],
)
def test_ranks_stay_within_their_nodes(ranks, threads, expected, two_sockets):
    assert assign_cpus(ranks, threads, two_sockets) == expected


def test_ranks_that_leave_cores_of_one_node_free_are_not_pinned(two_sockets, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: EVEN)
    assert assign_cpus(2, 1, two_sockets) == [None, None]
