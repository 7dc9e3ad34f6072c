"""Pictures and videos that are named by a uuid, and left out of later prompts."""

import logging

import numpy as np
import pytest

from stoker.errors import RequestError
from stoker.llm.metering import metering_tiles
from stoker.multimodal.named import NamedMedia
from stoker.multimodal.parts import Name, SharedItem, share_media
from stoker.multimodal.tiles import Tile
from tests.media.test_requests import PARAMS, TEXT, A, B, bits, run, seeing
from tests.media.tiny import IMAGE, VIDEO
from tests.support.running import start


@pytest.fixture(scope="module")
def llm(tiny):
    return start(tiny("gemma4").folder, threads=1)


@pytest.fixture(autouse=True)
def no_uuids(llm):
    llm.reset_mm_cache()


def naming(picture, uuid, text=TEXT, **more):
    return seeing(picture, text, multi_modal_uuids={"image": uuid}, **more)


def test_a_uuid_stands_for_its_picture(llm):
    for picture, uuid in ((A, "cat"), (B, "dog"), (A, "cat")):
        expected, sent, metered, again = bits(run(llm, seeing(picture))), np.array(picture), [], []
        with metering_tiles(metered.append):
            assert bits(run(llm, naming(sent, uuid))) == expected
        sent[:] = 0  # the caller's array is not what is kept
        with metering_tiles(again.append):
            assert bits(run(llm, naming(None, uuid))) == expected
        assert sum(again) == sum(metered) > 0


@pytest.mark.parametrize("sent", [(A, B), (A, B, A), (A, B, B), (A, b"no picture", B)])
def test_a_uuid_that_has_had_two_pictures_finds_neither(llm, sent):
    for picture in sent:
        if isinstance(picture, bytes):
            with pytest.raises(RequestError, match="The image"):
                run(llm, naming(picture, "cat"))
        else:
            assert bits(run(llm, naming(picture, "cat"))) == bits(run(llm, seeing(picture)))
    with pytest.raises(RequestError, match="used for different data"):
        run(llm, naming(None, "cat"))


def test_nor_does_one_that_had_both_in_one_prompt(llm):
    run(llm, naming([A, B], ["cat", "cat"], f"{IMAGE}{IMAGE}"))
    with pytest.raises(RequestError, match="used for different data"):
        run(llm, naming(None, "cat"))


def test_a_video_may_be_left_out_and_a_shared_one_counts_once(llm):
    def showing(video):
        media = {"multi_modal_data": {"video": video}, "multi_modal_uuids": {"video": "film"}}
        return bits(run(llm, {"prompt": f"See {VIDEO}", **media}))

    sent, again, shared = [], [], SharedItem(None)
    with metering_tiles(sent.append):
        expected = showing([A, B])
    with metering_tiles(again.append):
        assert showing(shared) == showing(shared) == expected
    assert sum(again) == sum(sent)
    assert showing(None) == expected != showing([B, A])


def test_new_data_that_is_refused_leaves_no_old_picture(llm):
    run(llm, naming(A, "cat"))
    with pytest.raises(RequestError, match="The image"):
        run(llm, naming(b"no picture", "cat"))
    with pytest.raises(RequestError, match="Nothing is kept"):
        run(llm, naming(None, "cat"))


def test_a_chat_may_name_a_picture_and_leave_it_out_at_once(llm):
    def asking(*pictures, **uuid):
        return [{"role": "user", "content": [{"image_pil": x, **uuid} for x in pictures]}]

    def chat(messages):
        return bits(llm.chat(messages, PARAMS, use_tqdm=False)[0])

    chat(asking(A, uuid="cat"))
    assert chat(asking(B, None, uuid="cat")) == chat(asking(B, B))
    assert chat(share_media(asking(B, None, uuid="dog"))) == chat(asking(B, B))
    assert chat(asking(None, uuid="dog")) == chat(asking(B))


@pytest.mark.parametrize(
    "other", [{"cache_salt": "x"}, {"mm_processor_kwargs": {"max_soft_tokens": 70}}]
)
def test_a_uuid_holds_only_for_its_salt_and_its_options(llm, other):
    run(llm, naming(A, "bird"))
    with pytest.raises(RequestError, match="Nothing is kept"):
        run(llm, naming(None, "bird", **other))
    expected = bits(run(llm, naming(B, "bird", **other)))
    assert bits(run(llm, naming(None, "bird", **other))) == expected


def test_a_miss_names_every_item_before_any_is_read(llm):
    run(llm, naming(A, "cat"))
    prompt = {
        "prompt": f"{IMAGE}{IMAGE}{IMAGE}{VIDEO}",
        "multi_modal_data": {"image": [b"no picture", None, None]},
        "multi_modal_uuids": {"image": [None, "cat", "new"], "video": "cat"},
    }
    with pytest.raises(RequestError, match=r"uuid of image 3 \('new'\), video 1 \('cat'\): send"):
        run(llm, prompt)


@pytest.mark.parametrize("uuids", ["a", {"image": ["a", "b"]}, {"image": 3}])
def test_uuids_of_a_wrong_form_are_refused(llm, uuids):
    with pytest.raises(RequestError, match=r"uuids? must be"):
        run(llm, seeing(A, multi_modal_uuids=uuids))


def test_the_resets_and_the_logged_share_of_hits(llm, caplog):
    def logged(prompt):
        llm.llm_engine.do_log_stats()
        run(llm, prompt)
        with caplog.at_level(logging.INFO, "stoker"):
            llm.llm_engine.do_log_stats()
        return caplog.messages[-1]

    llm.reset_prefix_cache()
    run(llm, naming(A, "cat"))
    assert "tile hits: 100%" in logged(naming(None, "cat"))
    llm.reset_encoder_cache()
    assert "tile hits: 0%" in logged(naming(None, "cat", f"Other words {IMAGE}"))
    llm.reset_mm_cache()
    with pytest.raises(RequestError, match="Nothing is kept"):
        run(llm, naming(None, "cat"))
    assert "tile hits: 0%" in logged(seeing(A))


def test_an_embedding_may_leave_its_picture_out(tiny):
    embedder = start(tiny("gemma4").folder, threads=1, runner="pooling")
    prompts = [seeing(A), naming(A, "cat"), naming(None, "cat"), seeing(B)]
    *same, other = (x.outputs.embedding for x in embedder.embed(prompts, use_tqdm=False))
    assert same[0] == same[1] == same[2] != other


def test_room_is_made_by_the_tenant_that_holds_the_most():
    store = NamedMedia(350_000)

    def put(tenant, uuid, size=100_000):
        tile = Tile(None, np.zeros(size, np.uint8), np.zeros(1), 0)
        store.put(Name(tenant, None, "image", uuid), {}, [tile])

    def kept(tenant):
        return "".join(x for x in "abcd" if store.get(Name(tenant, None, "image", x), {}))

    put(1, "a")
    for uuid in "bcd":
        put(2, uuid)
    assert (kept(1), kept(2)) == ("a", "cd")
    put(2, "d", 300_000)  # it would take the other's room, and the old "d" is wrong by now
    assert (kept(1), kept(2)) == ("a", "c")
