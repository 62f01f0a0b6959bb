"""Texts that share decoding steps, and beams, on one small model."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.checkpoints import greedy, small_model

import torchkiln
from torchkiln.runtime.generation.kv_cache import Context, KvCache
from torchkiln.runtime.module import generator_of

MODEL, BATCH, CONTEXT = small_model("llama"), 5, 64
PROMPTS = [random.Random(n).choices(range(3, 259), k=n) for n in (1, 2, 7, 19, 33, 40, 5)]


@pytest.fixture(scope="module")
def compiled():
    return torchkiln.compile(MODEL, task="generate", batch=BATCH, context=CONTEXT)


@pytest.fixture
def module(compiled):
    return compiled.new_state()


@pytest.fixture
def calls(monkeypatch):
    """The shape of each call's tokens."""
    shapes, run = [], KvCache._run
    monkeypatch.setattr(KvCache, "_run", lambda *x: shapes.append(x[2].shape) or run(*x))
    return shapes


def test_texts_join_and_leave_between_steps(module, calls):
    replies = module.generate_many(PROMPTS, 20, stop=())
    assert [x.tokens for x in replies] == [greedy(MODEL, x, 20, eos_token_id=None) for x in PROMPTS]
    assert max(texts for texts, _ in calls) == BATCH
    assert len(calls) <= 2 * 20 + len(PROMPTS)


def test_replies_that_are_read_in_turn_read_each_token_once(module, calls):
    replies = [module.generate(x, 12, stop=()) for x in PROMPTS[2:5]]
    list(zip(*(x._each_token() for x in replies)))
    assert sum(np.prod(x) for x in calls) == sum(len(x) + 11 for x in PROMPTS[2:5])
    assert calls.count((3, 1)) >= 8


def test_threads_share_steps_and_get_their_own_texts(module, calls):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        found = list(pool.map(lambda x: module.generate(x, 24).tokens, PROMPTS * 3))
    assert found == [greedy(MODEL, x, 24) for x in PROMPTS] * 3
    assert max(texts for texts, _ in calls) > 1


def test_a_shared_prefix_is_read_once(module, calls):
    prompts = [[*PROMPTS[5], x, x, x] for x in (7, 8, 9)]
    replies = module.generate_many(prompts, 1)
    assert [x.tokens for x in replies] == [greedy(MODEL, x, 1) for x in prompts]
    assert calls == [(1, 42), (1, 2), (1, 2), (3, 1)]


def test_the_bits_of_a_texts_logits_do_not_depend_on_its_neighbours(compiled):
    def logits(texts):
        cache = generator_of(compiled.new_state()).cache
        cache.step([Context(x) for x in texts])
        return cache.step([Context([*x, 9]) for x in texts])[-1]

    for count in range(1, BATCH):
        beside = logits([*PROMPTS[5 - count : 5][::-1], PROMPTS[2][::-1]])
        np.testing.assert_array_equal(beside, logits([PROMPTS[2][::-1]]))


def test_nor_on_what_the_cache_holds(compiled, module):
    def logprobs(module, prompt):
        return module.generate(prompt, 6, stop=(), logprobs=3).logprobs

    first = PROMPTS[4]
    turn = first + module.generate(first, 6, stop=()).tokens
    for prompt in (first, first[:-1], [*first, 7], [*first[:9], 7, 8], turn, first[:2], first[:3]):
        assert logprobs(module, prompt) == logprobs(compiled.new_state(), prompt)
    paused = module.generate(first[::-1], 31, stop=(), logprobs=3)
    _ = next(paused._each_token()), next(paused._each_token()), module.reset()
    assert (
        paused.logprobs
        == compiled.new_state().generate(first[::-1], 31, stop=(), logprobs=3).logprobs
    )


def test_full_texts_take_the_rows_of_ended_ones_and_fail_alone(module):
    prompts = [random.Random(n).choices(range(3, 259), k=CONTEXT - 3) for n in range(12)]
    *replies, long = module.generate_many([*prompts, [5] * CONTEXT], 4, stop=())
    assert [x.tokens for x in replies] == [greedy(MODEL, x, 4, eos_token_id=None) for x in prompts]
    with pytest.raises(torchkiln.KilnError, match="context is full"):
        _ = long.tokens


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"length_penalty": 2.0, "no_repeat_ngram_size": 2, "early_stopping": True},
        {"length_penalty": 0.0, "min_length": 12, "early_stopping": "never"},
        {"repetition_penalty": 1.5, "forced_eos_token_id": 2},
    ],
)
def test_beams_find_what_transformers_finds(module, settings, monkeypatch):
    ends = list(range(2, 259, 9))  # So many that beams end at several lengths.
    own = vars(generator_of(module).generation.settings)
    for name, value in (settings | {"eos_token_id": ends}).items():
        monkeypatch.setitem(own, name, [value] if name == "forced_eos_token_id" else value)
    for prompt, beams in zip(PROMPTS, (2, 3, 4, 5, 2, 3, 4)):
        expected = greedy(MODEL, prompt, 16, num_beams=beams, eos_token_id=ends, **settings)
        assert module.generate(prompt, 16, num_beams=beams).tokens == expected
