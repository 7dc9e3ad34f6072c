import pickle
import random
from array import array

from stoker.contracts.batch import Sampling, Span
from stoker.contracts.cache import NO_PAGE
from stoker.distributed.wire import FORGET_STEPS, BatchReader, BatchWriter


def new_span(seed):
    tables = [array("i", [seed]), array("i")]
    return Span(array("i", range(seed, seed + 5)), 5, 0, 5, 4, tables, Sampling(seed=seed))


def change(span, draw):
    values = draw.choice([span.tokens, *span.page_tables])
    match draw.randrange(5):
        case 0:
            del values[draw.randrange(len(values) + 1) :]
        case 1 if values:
            values[draw.randrange(len(values))] = NO_PAGE
        case 2:
            span.sampling = Sampling(seed=draw.randrange(99), logit_bias={3: 1.0})
    values.extend(draw.choices(range(1 << 20), k=draw.randrange(4)))
    span.end, span.mask = len(span.tokens), draw.choice([None, array("I", [7])])
    span.state_slot, span.state_writes = draw.randrange(9), [(span.end, draw.randrange(9))]


def test_a_rank_reads_the_batch_that_was_written():
    draw, writer, reader = random.Random(0), BatchWriter(), BatchReader()
    live = [new_span(seed) for seed in range(30)]
    for step in range(600):
        live[draw.randrange(len(live))] = new_span(step)  # which may get a dead one's id
        batch = draw.sample(live, draw.randint(1, 4))
        for span in batch:
            change(span, draw)
        assert reader.read(pickle.loads(pickle.dumps(writer.write(batch)))) == batch
    assert len(reader._arrays) <= 2 * FORGET_STEPS * 4


def test_a_step_of_a_long_sequence_takes_few_bytes():
    writer, span = BatchWriter(), new_span(0)
    span.tokens.extend(range(100_000))
    span.page_tables[0].extend(range(7000))
    writer.write([span])
    span.tokens.append(1)
    span.page_tables[0].append(2)
    assert len(pickle.dumps(writer.write([span]))) < 200
