"""Two layers of a published model's width in bfloat16, and transformers to hold stoker to."""

import random
import tempfile

import torch
import transformers

from stoker import LLM, SamplingParams
from tests.gpu.published import write_tokenizer
from tests.support.checkpoints import random_model

VOCABULARY = 32_768
# Quantiles of the errors, each with the multiple that is allowed of transformers' own in bfloat16.
# Where rounding can choose another expert, the largest error says nothing.
FACTORS = {0.5: 2, 0.9: 2.5, 1.0: 5}


class Reference:
    """Its weights are random, and large enough that attention is sharp and every one matters."""

    def __init__(self, rig, model):
        config = rig.config(model, is_shallow=True) | {"bos_token_id": 1, "eos_token_id": 2}
        config["vocab_size"] = self._vocab_size = min(config["vocab_size"], VOCABULARY)
        self._rig, self._random, self.folder = rig, random.Random(0), tempfile.mkdtemp()
        self._factors = {q: x for q, x in FACTORS.items() if q < 1 or "num_experts" not in config}
        with torch.device(rig.device):
            made = random_model(config.pop("model_type"), **config)
        made.to(torch.bfloat16).save_pretrained(self.folder)
        del made
        write_tokenizer(self.folder, self._vocab_size)
        load = transformers.AutoModelForCausalLM.from_pretrained
        self._exact, self.narrow = (
            load(self.folder, dtype=dtype, experts_implementation="eager").to(rig.device)
            for dtype in (torch.float32, torch.bfloat16)
        )

    def start(self, **settings):
        usual = {"kv_cache_memory_bytes": 256 << 20, "max_model_len": 4096}
        return LLM(self.folder, **self._rig.settings(**usual | settings))

    def generate(self, llm, lengths, new, *, scores_prompts=False):
        """One batch, with prompts of these lengths."""
        ids, tokens = range(3, self._vocab_size), self._rig.tokens
        prompts = [{"prompt_token_ids": self._random.choices(ids, k=tokens(n))} for n in lengths]
        usual = {"max_tokens": tokens(new), "ignore_eos": True, "logprobs": 0}
        usual["prompt_logprobs"] = 0 if scores_prompts else None
        params = [SamplingParams(seed=seed, **usual) for seed in range(len(prompts))]
        results = llm.generate(prompts, params, use_tqdm=False)
        assert {result.outputs[0].finish_reason for result in results} == {"length"}
        return results

    def check(self, label, results):
        """The logprobs of the prompts, and those of the outputs, must each be near enough."""
        errors = {"prompts": [], "outputs": []}
        for result in results:
            [output], size = result.outputs, len(result.prompt_token_ids) - 1
            tokens = [*result.prompt_token_ids, *output.token_ids]
            exact, narrow = (self._logprobs(x, tokens) for x in (self._exact, self.narrow))
            for kind, first, entries in [
                ("prompts", 0, (result.prompt_logprobs or [])[1:]),
                ("outputs", size, output.logprobs),
            ]:
                for place, entry in enumerate(entries, first):
                    ours = entry[tokens[place + 1]].logprob
                    errors[kind].append((ours - exact[place], narrow[place] - exact[place]))
        for kind, pairs in errors.items():
            if pairs:
                self._judge(f"{label}, {kind}", *torch.tensor(pairs).abs().T)

    def _judge(self, label, ours, theirs):
        medians = {"median_error": float(ours.median()), "of_transformers": float(theirs.median())}
        self._rig.note(label, tokens=len(ours), **medians, largest_error=float(ours.max()))
        for quantile, factor in self._factors.items():
            own, other = ours.quantile(quantile), theirs.quantile(quantile)
            assert own <= factor * other, f"errors of {own} and {other} at quantile {quantile}"

    @torch.no_grad()
    def _logprobs(self, model, tokens):
        """Of each token but the first."""
        ids = torch.tensor([tokens], device=self._rig.device)
        logprobs = model(ids[:, :-1]).logits[0].float().log_softmax(-1)
        return logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()
