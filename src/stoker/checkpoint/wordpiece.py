"""The tokenizer of a BERT-like model whose folder has only a `vocab.txt`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from stoker.checkpoint.reading import read_text
from stoker.checkpoint.tokenizer_config import USUAL_ROLES, class_name
from stoker.errors import StartError

# What frames a pair in each class. Other classes split words otherwise.
_CLASSES = {
    **dict.fromkeys(["Bert", "DistilBert"], processors.BertProcessing),
    "MPNet": processors.RobertaProcessing,
}


def read_wordpiece(
    path: Path, config: Mapping[str, Any], model_type: object
) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and its config with the class's special tokens, which is yet to be applied."""
    if (name := class_name(config, model_type)) not in _CLASSES:
        raise StartError(
            f"{path} is read only for the tokenizers of {', '.join(_CLASSES)}, and this model has "
            f"{name or 'none named':.100}: name a folder with a tokenizer.json with --tokenizer."
        )
    framing, config = _CLASSES[name], {**USUAL_ROLES[name], **config}
    lines = read_text(path).replace("\r\n", "\n").removesuffix("\n").split("\n")
    vocabulary = {token: number for number, token in enumerate(lines)}

    def special(role: str) -> tuple[str, int]:
        entry = config[f"{role}_token"]
        token = str(entry.get("content") if isinstance(entry, Mapping) else entry)
        if token not in vocabulary:
            raise StartError(f"{path} lacks the {role}_token, {token!r:.100}; fetch it again.")
        return token, vocabulary[token]

    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=special("unk")[0]))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = framing(special("sep"), special("cls"))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer, config
