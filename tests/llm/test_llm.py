import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from stoker import LLM, EngineError, Logprob, RequestError, SamplingParams
from stoker.text.detokenizer import Detokenizer
from tests.llm.parrot import CONTEXT, END_OF_TURN, POISON
from tests.text.vocabularies import BOS, EOS

HI = [{"role": "user", "content": "hi"}]


def complete(llm, prompt, **params):
    (result,) = llm.generate(prompt, SamplingParams(**params), use_tqdm=False)
    return result.outputs[0]


def texts(results):
    return [each.outputs[0].text for each in results]


def test_every_form_of_prompt(llm):
    ids = llm.get_tokenizer().encode("xy")
    forms = ["xy", {"prompt": "xy"}, {"prompt_token_ids": ids}, ids, np.array(ids)]
    params = SamplingParams(max_tokens=3)
    results = llm.generate(forms, params)
    assert texts(results) == ["xyx"] * 5
    assert [each.prompt for each in results] == ["xy", "xy", None, None, None]
    assert all(each.prompt_token_ids == ids and each.finished for each in results)
    assert [texts(llm.generate(form, params)) for form in forms] == [["xyx"]] * 5
    assert llm.generate([]) == []


def test_results_keep_the_order_of_the_prompts(llm):
    lengths = range(40, 0, -1)
    results = llm.generate(["x"] * 40, [SamplingParams(max_tokens=n, n=2) for n in lengths])
    assert [[(each.index, each.text) for each in result.outputs] for result in results] == [
        [(0, "x" * n), (1, "x" * n)] for n in lengths
    ]
    assert len({each.request_id for each in results}) == 40


def test_how_a_sample_ends(llm):
    def ending(prompt, **params):
        output = complete(llm, prompt, **params)
        return output.text, len(output.token_ids), output.finish_reason, output.stop_reason

    y = llm.get_tokenizer().convert_tokens_to_ids("y")
    visible = {"skip_special_tokens": False}
    assert ending("x</s>", **visible) == ("x", 2, "stop", None)
    assert ending("x</s>", include_stop_str_in_output=True, **visible) == ("x</s>", 2, "stop", None)
    assert ending("x<unk>") == ("x", 2, "stop", END_OF_TURN)
    assert ending("x</s>", ignore_eos=True, max_tokens=3) == ("xx", 3, "length", None)
    assert ending("x</s>", ignore_eos=True, stop_token_ids=[EOS]) == ("x", 2, "stop", EOS)
    assert ending("xy", stop_token_ids=[y]) == ("x", 2, "stop", y)
    assert ending("xyz", stop="zx", max_tokens=None) == ("xy", 4, "stop", "zx")
    assert ending("xy", detokenize=False) == ("", 16, "length", None)
    assert ending("x", max_tokens=10**6)[1:] == (CONTEXT - 2, "length", None)


def test_logprobs(llm):
    params = SamplingParams(max_tokens=2, logprobs=2, prompt_logprobs=0, n=2)
    (result,) = llm.generate("xy", params)
    _, x, y = result.prompt_token_ids
    assert result.prompt_logprobs == [None, {x: Logprob(-1.5, 2, "x")}, {y: Logprob(-1.5, 2, "y")}]
    for output in result.outputs:
        assert list(output.logprobs[0].items()) == [
            (x, Logprob(-1.5, 2, "x")),
            (y, Logprob(-0.5, 1, "y")),
        ]
        assert output.cumulative_logprob == -3
    plain = complete(llm, "x")
    assert (plain.logprobs, plain.cumulative_logprob) == (None, None)


def test_chat(parrot):
    llm = LLM("parrot")
    (result,) = llm.chat(HI)
    assert (result.prompt, result.outputs[0].text) == ("<s>[user]hi</s>[assistant]", "[user]hi")
    assert result.prompt_token_ids.count(BOS) == 1
    assert texts(llm.chat([HI, HI])) == ["[user]hi"] * 2

    llm = LLM(
        "parrot",
        chat_template="{{ a }}{{ b }}{{ messages[0].content }}",
        default_chat_template_kwargs={"a": 1, "b": 2},
    )
    assert llm.chat(HI, chat_template_kwargs={"b": 3})[0].prompt == "13hi"
    with pytest.raises(RequestError, match="option of its own"):
        llm.chat(HI, chat_template_kwargs={"messages": []})


def test_the_models_defaults_apply_only_without_params(parrot):
    parrot.generation_config |= {"temperature": 0.5, "max_new_tokens": 2}
    llm = LLM("parrot")
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.5, max_tokens=2)
    assert texts(llm.generate("x") + llm.generate("x", SamplingParams())) == ["xx", "x" * 16]


def test_the_prefix_cache_obeys_salts_and_resets(llm):
    def cached(**salt):
        return llm.generate({"prompt": "x" * 40, **salt})[0].num_cached_tokens

    assert [cached(), cached(), cached(cache_salt="s"), cached(cache_salt="s")] == [0, 32, 0, 32]
    llm.reset_prefix_cache()
    assert cached() == 0
    skip = SamplingParams(skip_reading_prefix_cache=True)
    assert [llm.generate("y" * 40, each)[0].num_cached_tokens for each in (skip, skip)] == [0, 0]
    assert llm.generate("y" * 40)[0].num_cached_tokens == 32


def test_the_progress_bar(llm, capsys):
    llm.generate(["x", "y"], use_tqdm=False)
    assert capsys.readouterr().err == ""
    llm.generate(["x", "y"])
    assert "2/2" in capsys.readouterr().err


def test_one_bad_prompt_starts_nothing(llm, parrot):
    with pytest.raises(RequestError, match="index 1"):
        llm.generate(["x", [10**6]])
    with pytest.raises(RequestError, match="1 entries for 2 prompts"):
        llm.generate(["x", "y"], [SamplingParams()])
    with pytest.raises(RequestError, match="lora_request"):
        llm.generate("x", lora_request=object())
    complete(llm, "x", max_tokens=1)
    assert len(parrot.spans) == 1


def test_a_failed_request_spares_the_others(llm, monkeypatch, caplog):
    push = Detokenizer.push
    prompt = llm.get_tokenizer().encode("qrstu")
    monkeypatch.setattr(
        Detokenizer, "push", lambda self, id: push(self, id) if id != prompt[1] else 1 / 0
    )
    results = llm.generate(["x", [BOS, POISON], prompt, "y"])
    assert [each.outputs[0].finish_reason for each in results] == [
        "length",
        "error",
        "error",
        "length",
    ]
    assert "2 of 4 requests failed" in caplog.text


def test_a_dead_engine_raises(llm, parrot):
    parrot.on_step = lambda: 1 / 0
    for _ in range(2):
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            llm.generate("x")


def test_several_threads_and_a_running_loop(llm):
    async def notebook_cell(letter):
        return complete(llm, letter).text

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda letter: asyncio.run(notebook_cell(letter)), "stuvwxyz" * 3))
    assert answers == [letter * 16 for letter in "stuvwxyz" * 3]


def test_ctrl_c_aborts_and_leaves_the_llm_usable(llm, parrot):
    heard = threading.Event()

    def hear(*_):
        if not heard.is_set():
            heard.set()
            raise KeyboardInterrupt

    def interrupt():
        """Python misses a signal that comes just before it blocks, until it next wakes."""
        parrot.on_step = lambda: None
        while not heard.wait(0.01):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    parrot.on_step = interrupt
    parrot.gate.clear()
    previous = signal.signal(signal.SIGINT, hear)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["x"] * 3, SamplingParams(max_tokens=None))
        parrot.gate.set()
        assert complete(llm, "y", max_tokens=2).text == "yy"
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(parrot.spans) == 3 + 2


def test_del_stops_the_engine(parrot):
    before = set(threading.enumerate())
    first, second = LLM("parrot"), LLM("parrot")
    results = first.generate("x", use_tqdm=False)
    del first
    assert parrot.times_closed == 1
    assert texts(second.generate("x", use_tqdm=False)) == texts(results)
    del second
    assert set(threading.enumerate()) <= before


def run_script(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_script_may_fork_and_exit_with_an_llm_alive(folder):
    script = """
import os, pathlib, sys, warnings
import stoker
from tests.support.fake_model import use_fake_model
from tests.llm.parrot import Parrot, plan_with
warnings.simplefilter("ignore", DeprecationWarning)
parrot = Parrot(pathlib.Path(sys.argv[1]))
parrot.close = lambda: print("closed")
use_fake_model(plan_with(parrot))
llm = stoker.LLM("parrot")
if os.fork():
    os.wait()
try:
    print(llm.generate("x", use_tqdm=False)[0].finished)
except stoker.EngineError:
    print("refused")
print(*{"jinja2", "tqdm", "torch", "asyncio"} & sys.modules.keys())
"""
    assert run_script(script, str(folder)) == ["refused", "True", "closed"]


def test_importing_the_package_imports_nothing_else():
    script = "import sys, stoker; print(*sys.modules)"
    heavy = ("stoker.", "numpy", "tokenizers", "asyncio")
    assert not [name for name in run_script(script) if name.startswith(heavy)]
