"""The modules and helpers that scripts import from vLLM."""

import importlib
import json
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from PIL import Image

import stoker
from stoker.entrypoints.paths import PATHS
from stoker.multimodal.utils import encode_image_url, fetch_image


def test_the_paths_work_as_a_script_first_import():
    script = """
from stoker.v1.engine.async_llm import AsyncLLM
from stoker.engine.arg_utils import AsyncEngineArgs
from stoker.exceptions import VLLMValidationError
import stoker
assert (AsyncLLM, AsyncEngineArgs) == (stoker.AsyncLLM, stoker.EngineArgs)
assert VLLMValidationError is stoker.RequestError
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("path", PATHS)
def test_each_path_has_its_names_and_no_file_hides_it(path):
    module = importlib.import_module(path)
    assert set(PATHS[path]) <= set(vars(module)) and not hasattr(module, "__file__")


@pytest.mark.parametrize("path", ["stoker.v1.worker", "stoker.platforms", "stoker.utils.inputs"])
def test_other_paths_stay_missing(path):
    with pytest.raises(ModuleNotFoundError, match=path):
        importlib.import_module(path)
    assert not hasattr(stoker, "platforms")


def test_the_parser_takes_vllms_spellings(capsys):
    from stoker.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument_group().add_argument("--own_name")
    parser.add_argument("--spec", "-sc", type=json.loads)
    parser.add_argument("rest", nargs="*")
    line = "--max_tokens=3 --spec.method ngram --own-name a_b.c -sc.a_b.c=2 -- --max_tokens"
    assert vars(parser.parse_args(line.split())) == {
        "max_tokens": 3,
        "own_name": "a_b.c",
        "spec": {"method": "ngram", "a_b": {"c": 2}},
        "rest": ["--max_tokens"],
    }
    with pytest.raises(SystemExit):
        parser.parse_args(["--spec.method"])
    assert "--spec.method: expected one argument" in capsys.readouterr().err


def test_a_picture_is_fetched_from_any_source_and_encoded(tmp_path):
    picture = Image.frombytes("RGB", (2, 2), bytes(range(12)))
    picture.save(path := tmp_path / "a.png")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        served = f"http://127.0.0.1:{server.server_port}/a.png"
        for source in (served, str(path), path.as_uri(), encode_image_url(picture)):
            assert fetch_image(source).tobytes() == picture.tobytes()
    with pytest.raises(stoker.RequestError, match="The image cannot be read"):
        fetch_image(str(tmp_path / "b.png"))


def test_an_embedding_is_printed_in_short(capsys):
    from stoker.utils.print_utils import print_embeddings

    print_embeddings([1.0, 2.0])
    print_embeddings([1, 2, 3, 4, 5], "Long")
    lines = capsys.readouterr().out.splitlines()
    assert lines == ["Embeddings: [1.0, 2.0] (size=2)", "Long: [1, 2, 3, 4, ...] (size=5)"]
