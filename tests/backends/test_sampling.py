"""The samplers, on logits that the test chooses, against transformers and against each other."""

import math
import random
from array import array
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from stoker.backends.cpu.backend import CpuBackend
from stoker.backends.torch.backend import Buckets, TorchBackend, plain_cpu_backend
from stoker.backends.torch.hardware import open_hardware
from stoker.backends.torch.kernel_set import KernelSet
from stoker.checkpoint.tensors import Tensor
from stoker.contracts.batch import NO_TOKEN, Sampling, Span
from stoker.contracts.runner import StepLimits
from stoker.graph.ops import Attention, Embed, Graph, Linear, RopeTable, Weight
from stoker.graph.select import select_outputs
from stoker.graph.spec import ModelSpec
from tests.support.running import ALL_KERNELS, CPU_KERNELS

VOCAB = 1003
LOGITS = (3 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))).numpy()
PROMPT, OUTPUT = np.argsort(-LOGITS)[[0, 2, 900]].tolist(), np.argsort(-LOGITS)[[1, 1, 3]].tolist()
MAX_SPANS = 2000

everywhere = pytest.mark.parametrize("kernels", [*ALL_KERNELS, "twins"], indirect=True)


def backend_of(kernels):
    if kernels == {"isa": "twins"}:  # the runner for GPUs, on CPU tensors
        torch.set_num_threads(1)
        plain = KernelSet(triton=False, graphs=False)
        return TorchBackend(open_hardware("cpu"), plain, Buckets(), async_scheduling=False)
    return CpuBackend(kernels["isa"], "float32", None) if "isa" in kernels else plain_cpu_backend(1)


class Constant:
    """A model whose logits are its head's bias."""

    def __init__(self, kernels, logits=LOGITS, mode="processed_logprobs"):
        self.logits = np.asarray(logits, np.float32)
        table = Weight("table", (len(logits), 2))
        x = Embed(table)
        attended = Attention(x, x, x, RopeTable((1.0,)), head_size=2, scale=1.0)
        graph = Graph({"logits": Linear(attended, table, Weight("bias", (len(logits),)))}, 16)
        limits = StepLimits(8 * MAX_SPANS, MAX_SPANS, MAX_SPANS, 16)
        executable = backend_of(kernels).compile(
            ModelSpec(select_outputs(graph), "float32", limits, mode)
        )
        self.runner = executable.load(self, MAX_SPANS, lambda count: None)

    def read(self, weight, expert=0):
        zeros = np.zeros((len(self.logits), 2), np.float32)
        return Tensor("float32", self.logits if weight.name == "bias" else zeros)

    def release(self):
        pass

    def sample(self, samplings, prompt=PROMPT, output=OUTPUT, banned=()):
        tokens = array("i", prompt + output)
        end = len(tokens)
        self.runner.submit(
            [
                Span(tokens, len(prompt), 0, end, end - 1, [array("i", [page])], sampling, banned)
                for page, sampling in enumerate(samplings)
            ]
        )
        return self.runner.collect()

    def verify(self, sampling, drafts, masks=None):
        """The samples after OUTPUT and after each draft. A mask is the tokens that it allows."""
        tokens, words = array("i", PROMPT + OUTPUT + drafts), None
        if masks is not None:
            size = 4 * math.ceil(VOCAB / 32)
            numbers = [sum(1 << token for token in mask) for mask in masks]
            words = array("I", b"".join(number.to_bytes(size, "little") for number in numbers))
        end, tables = len(tokens), [array("i", [0])]
        first = end - len(drafts) - 1
        span = Span(tokens, len(PROMPT), 0, end, first, tables, sampling, (), words, len(drafts))
        self.runner.submit([span])
        return self.runner.collect()


def distribution(sample):
    logprobs = torch.empty(VOCAB)
    logprobs[sample.logprobs.top_token_ids] = torch.tensor(sample.logprobs.top_logprobs)
    return logprobs


def random_sampling(rng):
    return Sampling(
        temperature=rng.choice([0.01, 0.5, 1, 2]),
        top_k=rng.choice([0, 0, 1, 5, 400, VOCAB - 1]),
        top_p=rng.choice([1, 1, 1e-30, 0.3, 0.9, 0.99]),
        min_p=rng.choice([0, 0, 0.001, 0.2, 1]),
        repetition_penalty=rng.choice([1, 0.7, 1.5]),
        frequency_penalty=rng.choice([0, -1, 0.6]),
        presence_penalty=rng.choice([0, -0.5, 2]),
        logit_bias=rng.choice([{}, {5: 9.5, PROMPT[0]: -3}]),
        seed=rng.getrandbits(64),
        logprobs=VOCAB,
    )


def by_transformers(sampling):
    ids, scores = torch.tensor([PROMPT + OUTPUT]), torch.tensor(LOGITS)[None]
    for token, bias in sampling.logit_bias.items():
        scores[0, token] += bias
    if sampling.repetition_penalty != 1:
        penalty = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)
        scores = penalty(ids, scores)
    for token, count in Counter(OUTPUT).items():
        scores[0, token] -= sampling.frequency_penalty * count + sampling.presence_penalty
    for warper in (
        transformers.TemperatureLogitsWarper(float(sampling.temperature)),
        transformers.MinPLogitsWarper(sampling.min_p),
        transformers.TopKLogitsWarper(sampling.top_k or VOCAB),
        transformers.TopPLogitsWarper(sampling.top_p),
    ):
        scores = warper(ids, scores) if getattr(warper, "top_p", 0) < 1 else scores
    return scores[0].log_softmax(0)


@everywhere
def test_processed_logprobs_match_transformers(kernels):
    samplings = [random_sampling(random.Random(seed)) for seed in range(150)]
    for sampling, sample in zip(samplings, Constant(kernels).sample(samplings), strict=True):
        expected = by_transformers(sampling)
        torch.testing.assert_close(distribution(sample), expected, atol=1e-3, rtol=1e-5)
        assert sample.logprobs.logprob == pytest.approx(expected[sample.token_id].item(), abs=1e-3)


@pytest.mark.parametrize("kernels", [*CPU_KERNELS, "twins"], indirect=True)
def test_a_seed_samples_the_same_token_on_both_backends(kernels):
    samplings = [random_sampling(random.Random(seed)) for seed in range(150)]
    ours, plain = (Constant(each).sample(samplings) for each in (kernels, {"backend": "torch"}))
    assert [sample.token_id for sample in ours] == [sample.token_id for sample in plain]


@everywhere
def test_samples_follow_the_distribution(kernels):
    probabilities = np.array([0.4, 0.25, 0.15, 0.1, 0.05, 0.03, 0.02])
    model = Constant(kernels, np.log(probabilities))
    samplings = [Sampling(temperature=1, seed=seed) for seed in range(MAX_SPANS)]
    first, second = (
        np.array([sample.token_id for sample in model.sample(samplings, [0] * length, [])])
        for length in (1, 2)
    )
    expected = 2 * MAX_SPANS * probabilities
    chi_square = ((np.bincount([*first, *second]) - expected) ** 2 / expected).sum()
    assert chi_square < 22.5  # six degrees of freedom, p = 0.001
    # One seed's samples at two positions agree only by chance.
    assert np.mean(first == second) == pytest.approx((probabilities**2).sum(), abs=0.035)


@everywhere
@pytest.mark.parametrize(
    "mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
)
def test_logprobs_modes(kernels, mode):
    best = int(LOGITS.argmax())
    sampling = Sampling(temperature=0.5, logit_bias={7: 100, best: -1}, logprobs=3)
    [sample] = Constant(kernels, mode=mode).sample([sampling])
    values = torch.tensor(LOGITS)
    if mode.startswith("processed"):
        values[[7, best]] += torch.tensor([100, -1])
        values /= 0.5
    if mode.endswith("logprobs"):
        values = values.log_softmax(0)
    assert sample.token_id == 7
    assert sample.logprobs.logprob == pytest.approx(values[7].item(), abs=1e-4)
    assert sample.logprobs.rank == 1 + (values > values[7]).sum()
    assert sample.logprobs.top_token_ids == values.topk(3).indices.tolist()
    assert sample.logprobs.top_logprobs == pytest.approx(values.topk(3).values.tolist(), abs=1e-4)


@everywhere
def test_ties_go_to_the_lowest_id_and_survive_top_k(kernels):
    model = Constant(kernels, [0, 5, 1, 5, 5])
    greedy, cut = model.sample([Sampling(), Sampling(temperature=1, top_k=2, logprobs=5)], [0], [])
    assert greedy.token_id == 1
    assert cut.logprobs.top_token_ids == [1, 3, 4, 0, 2]
    assert cut.logprobs.top_logprobs == pytest.approx([-math.log(3)] * 3 + [-math.inf] * 2)


@everywhere
def test_masks(kernels):
    model, worst = Constant(kernels), np.argsort(LOGITS)[:3].tolist()
    samplings = [
        Sampling(temperature=temperature, allowed_token_ids=worst, top_k=50, seed=seed)
        for seed, temperature in enumerate([0] + [2] * 60)
    ]
    sampled = [sample.token_id for sample in model.sample(samplings, banned=[worst[2]])]
    assert (sampled[0], set(sampled)) == (worst[1], set(worst[:2]))
    assert {sample.token_id for sample in model.sample(samplings, banned=worst)} == {NO_TOKEN}


@everywhere
@pytest.mark.parametrize("temperature", [0, 1])
def test_each_sample_has_its_own_grammar_mask(kernels, temperature):
    masks = [[0], [31], [32], [VOCAB - 1], [], [VOCAB + 2]]  # the last word has bits to spare
    sampling = Sampling(temperature=temperature, logit_bias={7: 100})
    samples = Constant(kernels).verify(sampling, [1] * 5, masks)
    assert [sample.token_id for sample in samples] == [0, 31, 32, VOCAB - 1, NO_TOKEN, NO_TOKEN]


@everywhere
def test_named_tokens_are_reported_in_place_of_the_best(kernels):
    lists = [[900, 3, 900, 0], [], [VOCAB - 1]]
    samplings = [Sampling(logprobs=len(each) or 2, logprob_token_ids=each) for each in lists]
    samples = Constant(kernels, mode="raw_logprobs").sample([Sampling(), *samplings])
    expected = torch.tensor(LOGITS).log_softmax(0)
    for named, sample in zip(lists, samples[1:], strict=True):
        ids = named or expected.topk(2).indices.tolist()
        assert (sample.logprobs.top_token_ids, sample.logprobs.rank) == (ids, 1)
        assert sample.logprobs.top_logprobs == pytest.approx(expected[ids].tolist(), abs=1e-5)


@everywhere
def test_raw_logprobs_are_taken_under_the_grammar_mask(kernels):
    allowed = [3, 64, 700]
    [sample] = Constant(kernels, mode="raw_logprobs").verify(Sampling(logprobs=4), [], [allowed])
    expected = torch.tensor(LOGITS[allowed]).log_softmax(0).sort(descending=True)
    assert sample.logprobs.top_token_ids[:3] == [allowed[index] for index in expected.indices]
    assert sample.logprobs.top_logprobs == pytest.approx(
        [*expected.values.tolist(), -math.inf], abs=1e-5
    )
    assert (sample.token_id, sample.logprobs.rank) == (sample.logprobs.top_token_ids[0], 1)


@everywhere
def test_a_sample_among_drafts_is_the_sample_of_a_sequence_that_ends_there(kernels):
    model, drafts = Constant(kernels), np.argsort(-LOGITS)[[4, 1, 5, 4]].tolist()
    for seed in range(8):
        sampling = random_sampling(random.Random(seed))
        alone = [model.sample([sampling], output=OUTPUT + drafts[:count])[0] for count in range(5)]
        assert model.verify(sampling, drafts) == alone


@everywhere
@pytest.mark.parametrize("penalty", [1e-37, 1e37])
def test_extreme_penalties_still_sample(kernels, penalty):
    sampling = Sampling(temperature=0.01, repetition_penalty=penalty, top_p=0.5, logprobs=1)
    [sample] = Constant(kernels).sample([sampling])
    assert (sample.token_id in PROMPT + OUTPUT) == (penalty < 1)
    assert math.isfinite(sample.logprobs.logprob)


@everywhere
@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_broken_logits_give_no_token(kernels, broken):
    samples = Constant(kernels, [1, broken, 2]).sample(
        [Sampling(), Sampling(temperature=1)], [0], []
    )
    assert [sample.token_id for sample in samples] == [NO_TOKEN] * 2
