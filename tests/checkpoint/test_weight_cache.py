"""A start from packed weights gives the bits of a start from the checkpoint, or does not happen."""

import fcntl
import json
import os
import threading
import time

import pytest
import torch

from stoker.backends.cpu import executable
from stoker.backends.cpu.library import Kernels, supported_instruction_sets
from stoker.checkpoint import checksums, weight_cache
from stoker.checkpoint.weight_cache import WeightCache, cache_folder, entries
from stoker.cli.main import main
from stoker.errors import EngineError
from tests.support.checkpoints import random_model, random_tokens, save
from tests.support.running import all_logprobs, start


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(random_model("llama"), tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def packings(tmp_path, monkeypatch):
    """Gets an item each time that weights are packed. The cache is empty, and takes tiny models."""
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(weight_cache, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(weight_cache, "SPARE_DISK_BYTES", 0)
    packings, fill = [], executable.fill

    def counted(weights, region, *rest):
        if len(region.bytes) > 100_000:  # not the toy model of the kernels' self-test
            packings.append(region.address)
        return fill(weights, region, *rest)

    monkeypatch.setattr(executable, "fill", counted)
    return packings


def wait_for_the_disk():
    for thread in threading.enumerate():
        if thread.name == "stoker-cache":
            thread.join()


def logprobs(folder, **settings):
    llm = start(folder, **settings)
    wait_for_the_disk()
    return all_logprobs(llm, random_tokens(9))[1]


def write_x(mapping):
    mapping.write(b"x")
    return []


def keep(name, size=1000, limit=1 << 20):
    file = WeightCache(name, "int4", name, limit).obtain(None, size, write_x)
    wait_for_the_disk()
    return file.mapping


def test_only_their_owner_may_read_packed_weights(monkeypatch):
    def modes():
        return [path.stat().st_mode & 0o777 for path in cache_folder().iterdir()]

    with monkeypatch.context() as patch:
        patch.setattr(weight_cache, "VERSION", 2)
        keep("earlier")
    entries()[0].path.chmod(0o644)
    while_packed, usual = [], os.umask(0)
    try:
        cache = WeightCache("private", "int4", "private", 1 << 20)
        cache.obtain(None, 1000, lambda _: while_packed.extend(modes()) or [])
    finally:
        os.umask(usual)
    wait_for_the_disk()
    assert while_packed == modes() == [0o600, 0o600]
    assert cache_folder().stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_later_start_packs_nothing_and_has_the_same_bits(folder, packings, quantization):
    without = logprobs(folder, quantization=quantization, weight_cache_bytes=0)
    assert not cache_folder().exists()
    for _ in range(2):
        assert torch.equal(logprobs(folder, quantization=quantization), without)
    assert len(packings) == 2


def test_what_changes_the_packed_bytes_gets_a_file_of_its_own(folder):
    variants = [{"dtype": "bfloat16"}, {"dtype": "float16"}]
    variants += [{"quantization": name} for name in ("int8", "fp8", "int4", "bitsandbytes")]
    variants += [{"hf_overrides": {"tie_word_embeddings": tied}} for tied in (False, True)]
    for count, settings in enumerate(variants, 1):
        expected = logprobs(folder, **settings, weight_cache_bytes=0)
        assert torch.equal(logprobs(folder, **settings), expected)
        assert len(entries()) == count


def test_what_does_not_change_them_shares_a_file(folder, packings):
    logprobs(folder)
    settings = {"max_num_seqs": 3, "max_model_len": 64, "seed": 5, "threads": 1}
    cached = logprobs(folder, **settings)
    assert len(packings) == 1
    assert torch.equal(cached, logprobs(folder, **settings, weight_cache_bytes=0))


def test_a_checkpoint_that_was_overwritten_under_its_old_date_is_packed_again(folder):
    before, path = logprobs(folder), folder / "model.safetensors"
    stat = path.stat()
    path.write_bytes(path.read_bytes()[:-400] + bytes(400))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = logprobs(folder)
    assert not torch.equal(after, before)
    assert torch.equal(after, logprobs(folder, weight_cache_bytes=0))


def flip(path, place=300_000):
    """In place, and under its old date."""
    stat = path.stat()
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, place)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), place)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


DAMAGES = {
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path: os.truncate(path, 0),
    "shifted": lambda path: path.write_bytes(path.read_bytes()[64:]),
    "flipped": flip,
    "flipped at the end": lambda path: flip(path, path.read_bytes().rindex(b'{"version"') - 1),
    "text": lambda path: path.write_bytes(b"[" * 9999),
    "folder": lambda path: (path.unlink(), path.mkdir()),
    "pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "link": lambda path: (path.unlink(), path.symlink_to("nowhere")),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_replaced(folder, packings, damage, caplog):
    expected = logprobs(folder)
    [entry] = entries()
    content = entry.path.read_bytes()
    DAMAGES[damage](entry.path)
    assert main(["cache"]) == 0
    assert torch.equal(logprobs(folder), expected)
    assert (len(packings), entry.path.read_bytes()) == (2, content)
    assert f"{entry.path} is damaged" in caplog.text


@pytest.mark.parametrize("damage", ["empty", "flipped"])
def test_damage_under_a_running_model_stops_it(folder, damage):
    llm = start(folder)
    wait_for_the_disk()
    all_logprobs(llm, random_tokens(9))
    DAMAGES[damage](entries()[0].path)
    for _ in range(2):
        with pytest.raises(EngineError, match="cut or written over while in use"):
            all_logprobs(llm, random_tokens(9))


@pytest.mark.skipif(not Kernels(supported_instruction_sets()[0]).compresses, reason="no gaps")
def test_nothing_reads_what_compression_leaves_over(tmp_path, packings, monkeypatch):
    monkeypatch.setattr(checksums, "SMALLEST_GAP", 2 * checksums.SUM_BYTES)
    sizes = {"hidden_size": 512, "intermediate_size": 200, "head_dim": 16}
    model = random_model("mixtral", num_hidden_layers=1, **sizes)
    folder = save(model, tmp_path / "model")
    expected = logprobs(folder, dtype="bfloat16")
    [entry] = entries()
    with entry.path.open("r+b") as file:
        _, (_, gaps) = weight_cache._trailer(file)["checksums"]
        assert sum(end - begin for begin, end in gaps) > entry.size / 5
        for begin, end in gaps:
            assert not any(os.pread(file.fileno(), end - begin, begin))
            inside = (begin // checksums.SUM_BYTES + 1) * checksums.SUM_BYTES
            os.pwrite(file.fileno(), b"\xff" * checksums.SUM_BYTES, inside)
    for place, count in [(None, 1), (gaps[0][0] - 1, 2), (gaps[0][1], 3)]:
        if place:
            flip(entry.path, place)
        assert torch.equal(logprobs(folder, dtype="bfloat16"), expected)
        assert len(packings) == count


def test_writing_the_trailer_does_not_count_as_a_change(monkeypatch):
    sums, checksum, cleanups = [], checksums._sum_whole, []

    def counted(mapping, gaps):
        sums.append(mapping)
        time.sleep(0.02)  # longer than a tick of the files' clock
        return checksum(mapping, gaps)

    monkeypatch.setattr(checksums, "_sum_whole", counted)
    monkeypatch.setattr(weight_cache, "_publish", lambda *given: cleanups.append(given[-1]))
    WeightCache("m", "int4", "m", 1 << 20).obtain(None, 1000, write_x).check()
    wait_for_the_disk()
    cleanups[0].close()
    assert len(sums) == 1


def test_weights_past_the_memory_are_never_read_whole_and_others_always(monkeypatch, caplog):
    events, sum_whole = [], checksums._sum_whole
    monkeypatch.setattr(checksums, "_sum_whole", lambda *x: events.append("sum") or sum_whole(*x))

    def events_of_a_start(exceeds_memory):
        events.clear()
        cache = WeightCache("m", "int4", "m", 1 << 20, exceeds_memory)
        cache.obtain(None, 1000, lambda mapping: events.append("pack") or write_x(mapping))
        wait_for_the_disk()
        return " ".join(events)

    starts = [True, True, False, False, True]
    assert list(map(events_of_a_start, starts)) == ["pack", "", "pack sum", "sum", ""]
    assert (len(entries()), caplog.messages) == (1, [])


def test_another_start_and_clearing_do_not_disturb_a_running_model(folder):
    expected, llm = logprobs(folder), start(folder)
    start(folder)
    assert main(["cache", "clear"]) == 0
    assert entries() == []
    assert torch.equal(all_logprobs(llm, random_tokens(9))[1], expected)


def test_dummy_weights_are_not_kept(folder):
    logprobs(folder, load_format="dummy")
    assert entries() == []


@pytest.mark.parametrize("cause", ["Not a directory", "no home folder", "more than its limit"])
def test_a_cache_that_cannot_be_used_costs_one_line(folder, cause, monkeypatch, caplog):
    expected = logprobs(folder, weight_cache_bytes=0)
    places = {"Not a directory": folder / "config.json", "no home folder": "~no-such-user/cache"}
    if cause in places:
        monkeypatch.setenv("STOKER_CACHE_DIR", str(places[cause]))
    limit = "1G" if cause in places else 1000
    assert torch.equal(logprobs(folder, weight_cache_bytes=limit), expected)
    [notice] = caplog.messages
    assert cause in notice


def test_the_file_that_was_used_longest_ago_makes_room():
    for name in "abc":
        keep(name)
    for age, entry in enumerate(sorted(entries(), key=lambda entry: entry.model)):
        os.utime(entry.path, (age, age))
    assert keep("a")[:2] == b"x\0"
    keep("d", limit=3600)
    assert {entry.model for entry in entries()} == {"a", "c", "d"}


def test_only_what_dead_writers_left_is_cleared_away():
    keep("a")
    dead, alive = (cache_folder() / f"{name}.unfinished" for name in ("dead", "alive"))
    dead.touch()
    with alive.open("wb") as writing:
        fcntl.flock(writing, fcntl.LOCK_EX)
        keep("b")
    assert (dead.exists(), alive.exists()) == (False, True)


def test_another_start_spares_a_file_that_is_about_to_be_locked(monkeypatch, caplog):
    flock = fcntl.flock

    def after_another_start(file, operation):
        if operation == fcntl.LOCK_EX:
            weight_cache.shrink_to(1 << 20)
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", after_another_start)
    keep("a")
    assert caplog.messages == []
    assert [path.suffix for path in cache_folder().iterdir()] == [weight_cache.SUFFIX]


def test_a_failed_packing_leaves_nothing():
    with pytest.raises(ZeroDivisionError):
        WeightCache("a", "int4", "a", 1 << 20).obtain(None, 1000, lambda _: 1 / 0)
    assert list(cache_folder().iterdir()) == []


def test_the_command_lists_and_clears(capsys):
    def run(*words):
        assert main(["cache", *words]) == 0
        return capsys.readouterr().out

    assert run() == f"Nothing in {cache_folder()}\n"
    keep("org/\x1b[2Jname", size=4096)
    (cache_folder() / "notes.txt").touch()
    header, row, _, total = run().splitlines()
    assert header.split() == ["model", "format", "size", "last", "used"]
    assert row.split()[:4] == ["org/\\x1b[2Jname", "int4", "4", "KiB"]
    assert total == f"1 file, 4 KiB, in {cache_folder()}"
    assert [file["format"] for file in json.loads(run("list", "--json"))["files"]] == ["int4"]
    assert run("clear") == f"1 file, 4 KiB, deleted from {cache_folder()}\n"
    assert [path.name for path in cache_folder().iterdir()] == ["notes.txt"]


def test_the_command_shows_and_counts_what_a_killed_start_left(capsys):
    keep("a")
    [entry] = entries()
    entry.path.rename(entry.path.with_suffix(".unfinished"))
    assert main(["cache"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["a", "unfinished"]
    assert main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.startswith("1 file,")
    assert not any(cache_folder().iterdir())
