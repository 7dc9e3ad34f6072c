"""Tiny random embedders and classifiers, as transformers and sentence-transformers write them."""

import json
import random

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, processors

from stoker import LLM
from tests.support.checkpoints import SIZES, random_model
from tests.text.vocabularies import BOS, EOS, byte_level

CONTEXT = 300  # more than one segment of the CPU's attention
FRAMES = {
    "bert": {"single": "<s> $A </s>", "pair": "<s> $A </s> $B:1 </s>:1"},
    "xlm-roberta": {"single": "<s> $A </s>", "pair": "<s> $A </s> </s> $B </s>"},
    "mpnet": {"single": "</s> $A </s>", "pair": "</s> $A </s> </s> $B </s>"},  # its pad id is 1
    "distilbert": {"single": "<s> $A </s>", "pair": "<s> $A </s> $B </s>"},
    "modernbert": {"single": "<s> $A </s>", "pair": "<s> $A </s> $B </s>"},
    "decoder": {"single": "$A </s>", "pair": "$A $B </s>"},
}
FIRST_POSITIONS = {"xlm-roberta": 1, "mpnet": 2}  # they start after the pad token's id
OWN = {
    "distilbert": {"hidden_dim": 100},
    "modernbert": {"local_attention": 40, "cls_token_id": 1, "sep_token_id": 2},
}


def text(length, seed=0):
    """Each of these characters is one token."""
    return "".join(random.Random(seed).choices("CDEFGcdfgijk.,", k=length))


TEXTS = [text(length, length) for length in (1, 40, 7, 280, 16)]


def write(folder, family, auto_class=transformers.AutoModel, **settings):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if family in FRAMES:
        positions = CONTEXT + FIRST_POSITIONS.get(family, 0)
        sizes = SIZES | {"max_position_embeddings": positions, "pad_token_id": 0}
        config = transformers.AutoConfig.for_model(family, **sizes | OWN.get(family, {}) | settings)
        model = auto_class.from_config(config)
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if weight.ndim == 2:
                    weight.normal_(0, weight.shape[1] ** -0.5)
                else:
                    weight.normal_(name.lower().endswith("norm.weight"), 0.2)
    else:
        settings = {"pad_token_id": 0, "max_position_embeddings": CONTEXT} | settings
        decoder = random_model(family, **settings)
        model = auto_class.from_config(decoder.config)
        model.load_state_dict(decoder.state_dict(), strict=False)
        model.base_model.load_state_dict(decoder.base_model.state_dict())
    model.save_pretrained(folder)

    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    byte_level(folder, pad_token="<unk>", model_input_names=names, chat_template=None)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        **FRAMES.get(family, FRAMES["decoder"]), special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return model.eval()


def write_modules(folder, pooling, *later):
    """In the older spelling, which most published models have."""
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: kind for kind in later}
    listed = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    modes = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    config = {"word_embedding_dimension": SIZES["hidden_size"]} | modes
    (folder / "1_Pooling/config.json").write_text(json.dumps(config))


def start(folder, **settings):
    return LLM(str(folder), **{"dtype": "float32", "threads": 1} | settings)


def embed(llm, texts, **options):
    return np.float32(
        [each.outputs.embedding for each in llm.embed(texts, use_tqdm=False, **options)]
    )


def score(llm, queries, documents, **options):
    results = llm.score(queries, documents, use_tqdm=False, **options)
    return np.float32([each.outputs.score for each in results])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4)
