from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, BrokenBarrierError
from unittest.mock import Mock

from stoker.loader import load as loading


def test_threads_share_one_bar_and_none_opens_after_the_load(monkeypatch):
    both = Barrier(2)

    def slow_bar(**_):
        try:
            both.wait(0.1)
        except BrokenBarrierError:
            return bar

    bar, tqdm = Mock(), Mock(side_effect=slow_bar)
    monkeypatch.setattr("tqdm.auto.tqdm", tqdm)
    monkeypatch.setattr(loading, "QUIET_SECONDS", -1)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with loading.loading_progress(10) as advance, ThreadPoolExecutor(2) as pool:
        list(pool.map(advance, [5, 5]))
    with loading.loading_progress(10) as too_late:
        pass
    too_late(10)
    assert (tqdm.call_count, bar.update.call_count, bar.close.call_count) == (1, 1, 1)


def test_a_log_gets_whole_lines_of_progress(monkeypatch, capsys):
    monkeypatch.setattr(loading, "_LOG_SECONDS", -1)
    with loading.loading_progress(10) as advance:
        advance(4)
        advance(6)
    assert capsys.readouterr().err == "Loading: 40%\nLoading: 100%\n"
