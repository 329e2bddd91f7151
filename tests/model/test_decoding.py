"""The table of bytes against the tokenizer's own decoding."""

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from baton.model import decoding

TOKENIZER = tiny.tokenizer()
TOKENIZER.add_tokens(["é", "a b", "思考", "Ġx", "  ", " ."])


def own(tokenizer, ids):
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def joined(tokenizer, ids):
    return decoding.decode(tokenizer, np.array(ids, np.int64), len(tokenizer) + 1)


@given(st.lists(st.integers(0, len(TOKENIZER))), st.text(), st.integers(0, 9))
def test_any_ids_give_the_tokenizers_text_also_inside_a_character(ids, text, cut):
    spelt = TOKENIZER.encode(text)
    for each in (ids, spelt, spelt[cut:] + ids, spelt[:-cut]):
        assert joined(TOKENIZER, each) == own(TOKENIZER, each)
    assert decoding._tables[TOKENIZER] is not None


def test_every_pair_of_bytes_before_a_continuation():
    single = [n for n in range(len(TOKENIZER)) if len(TOKENIZER.convert_ids_to_tokens(n)) == 1]
    last = TOKENIZER.encode("ü")[-1]
    ids = [token for a in single for b in single for token in (a, b, last)]
    assert joined(TOKENIZER, ids) == own(TOKENIZER, ids)


@pytest.mark.parametrize("change", ["decoder", "class", "tokens"])
def test_a_tokenizer_that_decodes_in_another_way_is_asked_itself(change):
    tokenizer = tiny.tokenizer()
    ids = tokenizer.encode("a b", add_special_tokens=False)
    if change == "decoder":
        tokenizer.backend_tokenizer.decoder = decoders.WordPiece()
    elif change == "class":
        reverse = {"_decode": lambda _, token_ids, **__: own(TOKENIZER, token_ids[::-1])}
        tokenizer.__class__ = type("Own", (type(tokenizer),), reverse)
    else:
        tokenizer.decode = lambda each, **_: own(TOKENIZER, each).upper()
    assert joined(tokenizer, ids) == own(tokenizer, ids) != "a b"
