"""A model that would think for ever is made to answer, whatever its format, grammar and drafts."""

import json
import random

import pytest

from stoker.sampling_params import StructuredOutputsParams
from stoker.text.parsers.parser import Phase
from stoker.text.parsers.thinking_budget import ThinkingBudget
from tests.server.parrot import EOS
from tests.text.families import FAMILIES, THOUGHT, TOOLS
from tests.text.stand_in import allowed, model_of, parse

THINKERS = [name for name, family in FAMILIES.items() if family.thinking]
RAMBLING = "abcdefghij" * 9  # a token for each letter


def limited(model, budget, form, structure=None):
    grammar = model.compiler.constrain(structure, form, ())
    return ThinkingBudget(budget, form, model.tokenizer, len(model.tokenizer), grammar)


def only_choice(model, constraint):
    choices = [each for each in range(len(model.tokenizer)) if allowed(constraint, each)]
    return choices[0] if len(choices) == 1 else None


def say(model, constraint, text, drafts=lambda: 0):
    """As the engine draws it, until a token is ruled out. Then follows all that is forced."""
    wanted, said = model.ids(text), []
    while wanted and allowed(constraint, wanted[0]):
        count = 1 + len(constraint.look_ahead(wanted[: min(drafts(), len(wanted) - 1)]))
        constraint.advance(wanted[:count])
        said += wanted[:count]
        del wanted[:count]
    while wanted and (forced := only_choice(model, constraint)) not in (None, EOS):
        constraint.advance([forced])
        said.append(forced)
    return said


def opening(model):
    """What a reply has before its thought, and how many of those tokens count."""
    text = model.family.thinking.partition(THOUGHT)[0]
    return text, len(text.rpartition(model.formats.reasoning.opener)[2])


@pytest.mark.parametrize("with_tokens", [True, False])
@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_ends_at_its_budget_with_or_without_drafts(name, with_tokens):
    model, rng = model_of(name, with_tokens or name == "harmony"), random.Random(0)
    form, (start, counted) = model.form({}), opening(model)
    for length in (0, 1, 7, 30):
        for drafts in (lambda: 0, lambda: rng.randrange(12), lambda: 99):
            constraint = limited(model, counted + length, form)
            said = say(model, constraint, start + RAMBLING, drafts)
            assert said == model.ids(start + RAMBLING[:length] + form.reasoning.closer)
            answer = form.reasoning.next_turn + form.reasoning.answer_header + RAMBLING
            said += say(model, constraint, answer, drafts)
            assert parse(form, [model.marked(said)]) == (RAMBLING[:length], RAMBLING, [])


@pytest.mark.parametrize("name", THINKERS)
def test_a_reply_within_its_budget_is_left_alone(name):
    model = model_of(name)
    constraint = limited(model, len(model.ids(model.family.thinking)), model.form())
    assert say(model, constraint, model.family.reply) == model.ids(model.family.reply)


@pytest.mark.parametrize("name", THINKERS)
def test_a_budget_of_nothing_closes_what_opens(name):
    model = model_of(name)
    form = model.form({})
    said = say(model, limited(model, 0, form), opening(model)[0] + RAMBLING)
    opener = "" if form.phase is Phase.THINKING else form.reasoning.opener
    assert said == model.ids(opener + form.reasoning.closer)


@pytest.mark.parametrize("name", THINKERS)
def test_a_grammar_binds_after_the_closer_that_was_forced(name):
    model = model_of(name)
    start, counted = opening(model)
    form = model.form({}, structured=True)
    constraint = limited(model, counted + 3, form, StructuredOutputsParams(choice=["yes"]))
    said = say(model, constraint, start + RAMBLING)
    said += say(model, constraint, "yes")
    assert parse(form, [model.marked(said)]) == ("abc", "yes", [])
    assert constraint.must_end


def test_a_required_call_follows_the_closer_that_was_forced():
    model = model_of("hermes")
    form = model.form(TOOLS, required=True)
    constraint = limited(model, 4, form)
    said = say(model, constraint, "<think>" + RAMBLING)
    assert not allowed(constraint, ord("a"))
    said += say(model, constraint, model.family.calls)
    reasoning, content, calls = parse(form, [model.marked(said)])
    assert (reasoning, content, json.loads(calls[0][1])["days"]) == ("abcd", "", 3)


def test_gpt_oss_cannot_get_round_it_by_thinking_again():
    model = model_of("harmony")
    form, start = model.form({}), opening(model)[0]
    constraint = limited(model, 2, form)
    said = say(model, constraint, start + RAMBLING)
    said += say(model, constraint, f"<|start|>assistant{start}{RAMBLING}", lambda: 99)
    said += say(model, constraint, "Yes.")
    assert parse(form, [model.marked(said)]) == ("ab", "Yes.", [])
