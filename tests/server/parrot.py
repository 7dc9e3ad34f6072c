"""`stoker` with a model that repeats its prompt for ever, so that a test can dictate the output.

MODEL is a folder from `write_tokenizer`. `--hf-overrides` may set `load_seconds`, `step_seconds`,
`poison`, a token that kills the engine, and `mine`, one on which the model merely raises.
"""

import json
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from stoker.checkpoint.tokenizer_folder import TokenizerFolder
from stoker.cli.main import main
from stoker.contracts.batch import Sample, TokenLogprobs
from stoker.contracts.cache import FULL, CacheLayout
from stoker.contracts.runner import StepLimits
from stoker.errors import EngineError
from stoker.graph.ops import Graph
from stoker.loader import load, start
from stoker.loader.checked_plan import Contents

BOS, EOS = 256, 257
VOCAB_SIZE = 258
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant ({{ enable_thinking }}):{% endif %}"
)


def write_tokenizer(folder):
    """A token for each byte, so every character beyond ASCII spans tokens."""
    from tokenizers import Tokenizer, decoders, models, processors

    vocab = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@dataclass
class Parrot:
    """Its own plan, and its own runner."""

    args: object
    tokenizer_source: TokenizerFolder
    limits: StepLimits
    load_seconds: float = 0
    step_seconds: float = 0
    poison: int | None = None
    mine: int | None = None
    vocab_size: int = VOCAB_SIZE
    vision: None = None
    lora: None = None
    routing: None = None

    def __post_init__(self):
        self.generation_config, self.task, self.is_gguf = {}, None, False
        self.eos_token_ids = frozenset([EOS])
        self.draft, self.has_draft_head, self.expert_traffic = None, False, (0.0, 1.0)
        self.key_costs, self.contents = {}, Contents("parrot", "float32", Graph({}, 0), {})
        self.cache = CacheLayout(2**16, (FULL,))
        self.summary = dict.fromkeys(("model", "kernels", "memory", "context"), "parrot")

    def pin_commits(self):
        pass

    def load(self):
        if self.load_seconds:
            print("loading", flush=True)
            time.sleep(self.load_seconds)
        return self

    def submit(self, batch):
        self.samples = [
            self.sample(span, position + 1)
            for span in batch
            for position in range(span.first_output, span.end)
        ]

    def sample(self, span, position):
        token = span.tokens[position % span.num_prompt_tokens]
        if token == self.poison:
            raise EngineError("poisoned")
        if token == self.mine:
            raise RuntimeError("a mine")
        in_prompt = position < span.num_prompt_tokens
        count = span.sampling.prompt_logprobs if in_prompt else span.sampling.logprobs
        if count is None:
            return Sample(token, None)
        top = [(token + rank) % VOCAB_SIZE for rank in range(count)]
        logprobs = [-1 / position, -5.0, *[-math.inf] * count][:count]
        return Sample(token, TokenLogprobs(-1 / position, 1, top, logprobs))

    def collect(self):
        if self.step_seconds:
            time.sleep(self.step_seconds)
        return self.samples

    def close(self):
        self.samples = []


def plan(args):
    limits = StepLimits(2048, args.max_num_seqs, 2048, args.max_model_len or 8192)
    return Parrot(args, TokenizerFolder(Path(args.model)), limits, **args.hf_overrides)


if __name__ == "__main__":
    # As `use_fake_model` does, which a file that is run by its path cannot import.
    start.plan_model, load.load_runner = plan, Parrot.load
    sys.exit(main())
