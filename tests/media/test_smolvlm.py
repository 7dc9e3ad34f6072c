"""The real SmolVLM."""

import pytest
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from stoker import LLM, SamplingParams
from tests.media.drawing import asking, data_url, encoded, shape

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe the shape and its colour."
ONE_TILE = {"size": {"longest_edge": 512}}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def describe():
    llm = LLM(SMOLVLM, mm_processor_kwargs=ONE_TILE)

    def describe(data, question=QUESTION):
        params = SamplingParams(temperature=0, max_tokens=24)
        [result] = llm.chat(asking(question, data_url(data)), params, use_tqdm=False)
        return result.outputs[0].text.lower()

    return describe


def test_it_describes_what_the_test_draws(describe):
    pictures = encoded(shape("ellipse", "red")), encoded(shape("rectangle", "blue"))
    circle, square = (describe(each, "What shape is this?") for each in pictures)
    assert "circle" in circle
    assert "square" in square
    red, blue = (describe(each, "What color is the shape?") for each in pictures)
    assert "red" in red
    assert "blue" in blue


def test_a_photo_as_people_have_it_gives_the_clean_answer(describe):
    clean = shape("ellipse", "red")
    clear = clean.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 640, 60))
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = encoded(clear.rotate(90, expand=True), "WEBP", exif=exif, lossless=True)
    assert describe(photo) == describe(encoded(clean))


@torch.no_grad()
def test_it_matches_transformers():
    picture, options = shape("ellipse", "red", (700, 300)), {"size": {"longest_edge": 1024}}
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0, prompt_logprobs=0)
    llm = LLM(SMOLVLM, dtype="float32", mm_processor_kwargs=options)
    [result] = llm.chat(asking(QUESTION, data_url(encoded(picture))), params, use_tqdm=False)
    [output] = result.outputs

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLVLM)
    pixels = Idefics3ImageProcessorPil.from_pretrained(SMOLVLM, **options)
    messages = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    ]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = transformers.Idefics3Processor(pixels, tokenizer, 64)([picture], text)
    assert result.prompt_token_ids == inputs["input_ids"][0]

    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    ids = [*result.prompt_token_ids, *output.token_ids]
    logits = model(
        torch.tensor([ids[:-1]]), pixel_values=torch.tensor(inputs["pixel_values"])
    ).logits
    expected = logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    scored = zip(ids[1:], [*result.prompt_logprobs[1:], *output.logprobs], strict=True)
    found = torch.tensor([entry[token].logprob for token, entry in scored])
    assert (found - expected).abs().max() < 5e-3
