"""A model of integers whose answers go wrong if any page or state slot does."""

from array import array
from collections import deque
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile
from operator import eq
from typing import NamedTuple

from stoker.contracts.batch import NO_TOKEN, Sample, TokenLogprobs
from stoker.contracts.cache import NO_PAGE, NO_SLOT, PAGE_TOKENS, CacheLayout, attention_cache
from stoker.errors import EngineError

VOCAB_SIZE = 8
POISON = 99  # from this token on, the logits are not finite


def layout(num_pages, windows, num_slots=0):
    """`windows` has None for full attention. With slots, the model has recurrent layers too."""
    return CacheLayout(num_pages, tuple(map(attention_cache, windows)), num_slots)


@dataclass
class FakeItem:
    start: int
    end: int
    key: bytes
    is_bidirectional: bool = False
    cost: int = 0  # what is left of it
    rope_shift: int = 0


class FakeAdapter(NamedTuple):
    key: bytes


def inputs_of(tokens, media, adapter):
    """What each position's embedding stands for."""
    inputs = [(token, int.from_bytes(adapter.key, "big") if adapter else -1) for token in tokens]
    for medium in media:
        for position in range(medium.start, min(medium.end, len(inputs))):
            inputs[position] = (*inputs[position], *medium.key, medium.end - position)
    return inputs


def kv_of(tokens, sampling):
    """Each position's KV. As in a deep model, it depends on all the tokens so far.

    `top_k` stands for the tenant, so that sharing pages across salts changes the answer.
    """
    states = accumulate(tokens, lambda state, token: hash((state, token)), initial=sampling.top_k)
    return list(states)[1:]


def first_read(spec, position):
    return max(0, position - spec.window + 1) if spec.kind == "window" else 0


class FakeGrammar:
    """What it allows depends on the whole output so far. Now and then it ends, or fails."""

    def __init__(self, seed):
        self.state = seed

    @property
    def must_end(self):
        return self.state % 61 == 0

    @property
    def mask(self):
        return array("I", [1 if self.must_end else (self.state | self.state >> 8) & 255 | 6])

    def advance(self, token_ids):
        for token in token_ids:
            assert self.mask[0] >> token & 1
            self.state = hash((self.state, token)) % 2**40
            if self.state % 97 == 0:
                raise EngineError("too complex")

    def look_ahead(self, token_ids):
        ahead, masks = FakeGrammar(self.state), []
        for token in token_ids:
            try:
                ahead.advance([token])
            except (AssertionError, EngineError):
                break
            if ahead.must_end or self.must_end:
                break
            masks.append(ahead.mask)
        return masks


def ruled_out(word):
    return {token for token in range(VOCAB_SIZE) if not word >> token & 1}


def sample_after(position, tokens, attended, sampling, banned):
    """Score or draw the token after `position`, given the KV that it attended to."""
    if POISON in tokens[: position + 1]:
        return Sample(NO_TOKEN, None)
    state = hash(tuple(map(tuple, attended))) % 2**40
    logprobs = TokenLogprobs(-float(state), 1, [], [])
    if position + 1 < len(tokens):
        return Sample(tokens[position + 1], logprobs)
    allowed = [
        token for token in sampling.allowed_token_ids or range(VOCAB_SIZE) if token not in banned
    ]
    if not allowed:
        return Sample(NO_TOKEN, None)
    token = allowed[hash((state, sampling.seed)) % len(allowed)]
    return Sample(token, None if sampling.logprobs is None else logprobs)


def answer_alone(request, cache):
    """(tokens, logprobs, prompt logprobs, finish reason), with no engine and no pages."""
    tokens, sampling = list(request.prompt_token_ids), request.sampling
    kv = kv_of(inputs_of(tokens, request.media, request.adapter), sampling)

    def sample(position, banned=()):
        attended = [kv[first_read(spec, position) : position + 1] for spec in cache.groups]
        attended += [[kv[position]]] if cache.num_slots else []
        return sample_after(position, tokens, attended, sampling, banned)

    scores = None
    if sampling.prompt_logprobs is not None:
        scores = [sample(position).logprobs for position in range(len(tokens) - 1)]
        if None in scores:
            return [], [], None, "error"
    output, logprobs = [], []
    grammar = request.constrain and request.constrain()
    while len(output) < request.max_tokens:
        banned = {
            last
            for *rest, last in request.bad_words
            if len(rest) <= len(output) and output[len(output) - len(rest) :] == rest
        }
        if len(output) < request.min_tokens and not (grammar and grammar.must_end):
            banned |= request.early_banned_token_ids
        if grammar:
            banned |= ruled_out(grammar.mask[0])
        token, logprob, _ = sample(len(tokens) - 1, banned)
        if token == NO_TOKEN:
            return output, logprobs, scores if output else None, "error"
        output.append(token)
        logprobs += [logprob] if logprob else []
        if token in request.stop_token_ids:
            return output, logprobs, scores, "stop"
        if grammar and len(output) < request.max_tokens:
            try:
                grammar.advance([token])
            except EngineError:
                return output, logprobs, scores, "error"
        tokens.append(token)
        kv.append(hash((kv[-1], *inputs_of([token], (), request.adapter))))
    return output, logprobs, scores, "length"


def check_slots(batch, num_slots):
    """What `Span` promises of a step's state slots."""
    written = [slot for span in batch for _, slot in span.state_writes]
    assert len(set(written) - {span.state_slot for span in batch}) == len(written)
    assert 0 <= min(written) <= max(written) < num_slots
    for span in batch:
        assert (span.state_slot == NO_SLOT) == (span.start == 0)
        ends = [end for end, _ in span.state_writes]
        assert ends == sorted(set(ends)) and ends[0] > span.start
        assert ends[-1 - span.num_drafts :] == [*range(span.end - span.num_drafts, span.end + 1)]


class FakeRunner:
    """Writes KV into pages, reads it back through the page tables, and checks the limits."""

    def __init__(self, cache, limits):
        self.cache, self.limits = cache, limits
        self.slots = {}  # (page, offset) -> (group, KV)
        self.states = {}  # state slot -> (how many tokens it is after, the state)
        self.num_steps = self.num_computed = 0
        self.num_closes = 0
        self.media = {}  # all of a request's, by the identity of its sampling
        self.draft_model, self._guesses = None, {}  # by `pending`
        self._results = deque()

    def submit(self, batch):
        for span in batch:
            assert span.pending is None or not (span.num_drafts or span.num_unsure or span.mask)
        self.begin(batch)
        self.finish([span for span, _, _ in self._begun])

    def begin(self, batch):
        assert 0 < len(batch) <= self.limits.max_sequences
        assert sum(span.end - span.start for span in batch) <= self.limits.max_tokens
        assert sum(span.end - span.first_output for span in batch) <= self.limits.max_outputs
        assert len(self._results) < self.limits.stages + self.limits.async_scheduling
        batch = [span if span.pending is None else self._with_pending(span) for span in batch]
        assert len({span.adapter for span in batch} - {None}) <= self.limits.max_adapters
        truths = [kv_of(self._inputs(span), span.sampling) for span in batch]
        writers = {}
        self.num_steps += 1
        for span, kv in zip(batch, truths, strict=True):
            assert 0 <= span.start <= span.first_output <= span.end <= len(span.tokens)
            assert span.start < span.end <= self.limits.max_context
            self.num_computed += span.end - span.start
            for group, table in enumerate(span.page_tables):
                for position in range(span.start, span.end):
                    page, offset = self._slot(table, position)
                    assert writers.setdefault(page, span) is span
                    self.slots[page, offset] = (group, kv[position])
        if self.cache.num_slots:
            check_slots(batch, self.cache.num_slots)
        self._begun = [self._attend(span, kv) for span, kv in zip(batch, truths, strict=True)]

    def finish(self, batch):
        samples = []
        for span, (begun, read, states) in zip(batch, self._begun, strict=True):
            if span.first_output < span.end:
                assert (span.start, span.first_output) == (begun.start, begun.first_output)
                assert span.end <= begun.end and span.tokens == begun.tokens[: len(span.tokens)]
                samples += self._sample(span, read, states)
        self._results.append(samples)

    def collect(self):
        return self._results.popleft()

    def guess(self, batch, counts):
        known, pending = batch[: len(batch) - len(counts)], batch[len(batch) - len(counts) :]
        assert all(span.first_output == span.end for span in known) and not self._guesses
        self.draft_model.submit(known)
        self.draft_model.collect()
        going = [
            (self._with_pending(span), span.state_slot, count)
            for span, count in zip(pending, counts, strict=True)
        ]
        while going:
            self.draft_model.submit([replace(span, pending=None) for span, _, _ in going])
            stepped, going = zip(going, self.draft_model.collect(), strict=True), []
            for (span, spare, count), (token, *_) in stepped:
                drafts = self._guesses.setdefault(span.pending, [])
                drafts += [token] * (token != NO_TOKEN)
                if token != NO_TOKEN and len(drafts) < count:
                    span.tokens.append(token)
                    span.start, span.first_output, span.end = span.end, span.end, span.end + 1
                    if span.state_writes:
                        [(_, written)], span.state_writes = span.state_writes, [(span.end, spare)]
                        span.state_slot = spare = written
                    going.append((span, spare, count))

    def guesses(self):
        found, self._guesses = self._guesses, {}
        return list(found.values())

    def encode(self, item, tokens):
        assert 0 < tokens <= self.limits.max_tokens
        item.cost = max(0, item.cost - tokens)

    def close(self):
        self.num_closes += 1

    def _inputs(self, span):
        media = self.media.get(id(span.sampling), ())
        overlapping = [each for each in media if each.start < span.end and each.end > span.start]
        assert list(span.media) == overlapping
        shifts = [0, *(each.rope_shift for each in media if each.start < span.end)]
        assert span.rope_shift == shifts[-1]
        assert all(end <= span.end for _, end in span.bidirectional_ranges)
        return inputs_of(span.tokens[: span.end], media, span.adapter)

    def _with_pending(self, span):
        assert self.limits.async_scheduling
        assert span.start + 1 + span.num_drafts == span.end == len(span.tokens)
        sure, samples = span.start - span.num_unsure, self._results[-1][: span.pending + 1]
        drawn = [max(0, each.token_id) for each in samples[-1 - span.num_unsure :]]
        accepted = sum(takewhile(bool, map(eq, drawn, span.tokens[sure : span.start])))
        start, drafts = sure + accepted, span.tokens[span.start + 1 :]
        if (guessed := self._guesses.get(span.pending)) is not None:
            drafts = array("i", [*guessed, *[0] * (len(drafts) - len(guessed))])
        tokens = span.tokens[:start] + array("i", [drawn[accepted]]) + drafts
        moved = replace(span, tokens=tokens, start=start, first_output=start, end=len(tokens))
        moved.state_writes = [(end - span.start + start, slot) for end, slot in span.state_writes]
        if span.unsure_slots:
            moved.state_slot = span.unsure_slots[accepted]
        return moved

    def _recur(self, span):
        """The state after each position of the span, from the slot alone."""
        start, state = self.states[span.state_slot] if span.start else (0, span.sampling.top_k)
        assert start == span.start
        states = {}
        for position, token in enumerate(self._inputs(span)[span.start :], span.start):
            state = states[position] = hash((state, token))
        self.states |= {slot: (end, states[end - 1]) for end, slot in span.state_writes}
        return states

    def _attend(self, span, truth):
        states = self._recur(span) if self.cache.num_slots else {}
        assert all(state == truth[position] for position, state in states.items())
        read = []
        for group, spec in enumerate(self.cache.groups):
            first = first_read(spec, span.start)
            table = span.page_tables[group]
            found = [self.slots[self._slot(table, position)] for position in range(first, span.end)]
            # Checked here too, since a chunk with no output has no sample to spoil.
            assert found == [(group, kv) for kv in truth[first:]]
            read.append([None] * first + [kv for _, kv in found])
        return replace(span, tokens=span.tokens[:]), read, states

    def _sample(self, span, read, states):
        num_known = len(span.tokens) - span.num_drafts
        assert span.mask is None or len(span.mask) == span.end - num_known + 1
        for position in range(span.first_output, span.end):
            banned, draw = set(span.banned_token_ids), position + 1 - num_known
            if span.mask is not None and draw >= 0:
                banned |= ruled_out(span.mask[draw])
            tokens = span.tokens[: max(num_known, position + 1)]
            attended = [
                kv[first_read(spec, position) : position + 1]
                for kv, spec in zip(read, self.cache.groups, strict=True)
            ]
            attended += [[states[position]]] if states else []
            yield sample_after(position, tokens, attended, span.sampling, banned)

    def _slot(self, table, position):
        index, offset = divmod(position, PAGE_TOKENS)
        assert table[index] != NO_PAGE and 0 <= table[index] < self.cache.num_pages
        return table[index], offset
