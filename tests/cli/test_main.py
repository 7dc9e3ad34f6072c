import logging
import os
import subprocess
import sys

import pytest

import stoker
from stoker.cli.commands import COMMANDS
from stoker.cli.main import main
from stoker.errors import StartError


@pytest.fixture
def serve_does(monkeypatch):
    def replace(action):
        command = COMMANDS["serve"]._replace(run=lambda *_: action())
        monkeypatch.setitem(COMMANDS, "serve", command)

    return replace


def python(code):
    environment = {k: v for k, v in os.environ.items() if k != "OPENBLAS_NUM_THREADS"}
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, env=environment)
    return run.stdout.decode().splitlines()[-1]


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"stoker {stoker.__version__}\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "bench"),
        ("serve --help", "--[no-]enable-prefix-caching"),
        ("chat m -h", "--system TEXT"),
        ("doctor -h", "--json"),
        ("serve --help=all", "--[no-]enable-prefix-caching"),
        ("help bench", "--concurrency N"),
    ],
)
def test_help_fits_a_terminal(line, expected, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main(line.split()) == 0
    text = capsys.readouterr().out
    assert expected in text
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("srve m", "did you mean serve?"),
        ("serve", "No model"),
        ("serve m --prot 1", "did you mean --port?"),
        ("serve m --\x1b[2J", "--\\x1b[2J is not a flag"),
        ("serve m --allow-credentials --middleware k", "--middleware is not supported"),
        ("chat m --port 1", "--port is not a flag of `chat`"),
        ("chat m --temperature 3", "--temperature must be"),
        ("bench", "a model to start, or the --url"),
        ("bench m --api chat", "--api needs --url"),
        ("bench --url 127.0.0.1:1 --threads 2", "--threads cannot change a server"),
        ("bench --url ftp://127.0.0.1", "--url must look like"),
        ("bench --url 127.0.0.1:port", "--url is not a valid address"),
    ],
)
def test_a_mistake_ends_in_one_line(line, expected, capsys):
    assert main(line.split()) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert expected in err.splitlines()[-1]
    assert all("has no effect" in notice for notice in err.splitlines()[:-1])


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--prot 1 --dtpye half --seed", ["--prot", "--dtpye", "--seed"]),
        (
            "--middleware k --port x --dtype x --nnodes 2",
            ["--middleware", "--port", "--dtype", "--nnodes"],
        ),
    ],
)
def test_mistakes_are_reported_together(flags, named, capsys):
    assert main(["serve", "m", *flags.split()]) == 1
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == named


def test_verbose_keeps_the_traceback():
    with pytest.raises(StartError):
        main(["serve", "m", "--prot", "--verbose"])


def test_ctrl_c_is_quiet(serve_does, capsys):
    def interrupt():
        raise KeyboardInterrupt

    serve_does(interrupt)
    assert main(["serve", "m"]) == 130
    assert capsys.readouterr() == ("", "")


def test_a_notice_is_one_plain_line(serve_does, capsys):
    serve_does(lambda: logging.getLogger("stoker").warning("a %s", "b\nc\x1b[2J"))
    assert main(["serve", "m"]) == 0
    assert capsys.readouterr().err == "a b c\\x1b[2J\n"


def test_help_and_mistakes_import_no_dependency():
    code = """if True:
        import sys
        before = set(sys.modules)
        from stoker.cli.main import main
        for line in ("--help", "serve -h", "serve m --prot 1", "chat m -q x", "bench m -tp x"):
            main(line.split())
        loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(sorted(loaded - sys.stdlib_module_names - {"org"}), "asyncio" in loaded)
    """
    assert python(code) == "['stoker'] False"


@pytest.mark.parametrize(("backend", "expected"), [("cpu", "1"), ("torch", "None")])
def test_blas_is_held_to_one_thread_before_numpy_loads(backend, expected):
    code = f"""if True:
        import os, sys, types
        from stoker.cli.main import main
        def serve(*_):
            print(os.environ.get("OPENBLAS_NUM_THREADS"), "numpy" in sys.modules)
        sys.modules["stoker.server.run"] = types.SimpleNamespace(serve=serve)
        main(["serve", "m", "--backend", "{backend}"])
    """
    assert python(code) == f"{expected} False"
