"""A model for the real engine that needs no weights: it says its prompt again, over and over."""

import threading
from types import SimpleNamespace

from stoker.checkpoint.tokenizer_folder import TokenizerFolder
from stoker.contracts.batch import NO_TOKEN, Sample, TokenLogprobs
from stoker.contracts.cache import FULL, CacheLayout
from stoker.contracts.runner import StepLimits
from tests.text.vocabularies import EOS

VOCAB_SIZE = 320  # padded, so larger than the tokenizers'
CONTEXT = 256
END_OF_TURN = 0  # an end token that only the generation config names
POISON = 319  # no token can follow it


class Parrot:
    def __init__(self, folder):
        self.folder = folder
        self.generation_config = {}
        self.gate = threading.Event()  # steps wait while it is clear
        self.gate.set()
        self.on_step = lambda: None
        self.spans = []
        self.times_loaded = self.times_closed = 0

    def load(self):
        self.times_loaded += 1
        return self

    def submit(self, batch):
        self.spans += batch
        self._samples = [
            _sample(span, position + 1)
            for span in batch
            for position in range(span.first_output, span.end)
        ]

    def collect(self):
        self.on_step()
        self.gate.wait()
        return self._samples

    def close(self):
        self.times_closed += 1


def _sample(span, position):
    """The prompt's first token, a BOS, is not repeated."""
    token = span.tokens[1 + (position - 1) % max(1, span.num_prompt_tokens - 1)]
    scoring = position < span.num_prompt_tokens
    count = span.sampling.prompt_logprobs if scoring else span.sampling.logprobs
    if token == POISON and not scoring:
        return Sample(NO_TOKEN, None)
    if count is None:
        return Sample(token, None)
    top = [(token + 1) % VOCAB_SIZE, token, *range(300, 318)][:count]
    return Sample(token, TokenLogprobs(-1.5, 2, top, [-0.5 - rank for rank in range(len(top))]))


def plan_with(parrot):
    return lambda args: SimpleNamespace(
        args=args,
        key_costs={},
        expert_traffic=(0.0, 1.0),
        vision=None,
        lora=None,
        task=None,
        is_gguf=False,
        contents=None,
        tokenizer_source=TokenizerFolder(parrot.folder),
        generation_config=parrot.generation_config,
        eos_token_ids=frozenset({EOS, END_OF_TURN}),
        vocab_size=VOCAB_SIZE,
        routing=None,
        limits=StepLimits(max_tokens=64, max_sequences=16, max_outputs=32, max_context=CONTEXT),
        cache=CacheLayout(256, (FULL,)),
        load=parrot.load,
        pin_commits=lambda: None,
    )
