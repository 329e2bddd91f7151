"""Token ids to text. A byte-level tokenizer's is joined from a table, which is much faster."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from tokenizers.decoders import ByteLevel
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
# Each id's bytes, from when it is first met. None for a tokenizer that decodes in another way.
_tables: WeakKeyDictionary[Any, tuple[np.ndarray, np.ndarray] | None] = WeakKeyDictionary()
_leads: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()


def decode(tokenizer: Any, ids: np.ndarray, token_count: int) -> str:
    """What the tokenizer gives for `ids`, which are all below `token_count`."""
    if tokenizer not in _tables:
        empty = np.empty(token_count, object), np.zeros(token_count, bool)
        _tables[tokenizer] = empty if _joins_bytes(tokenizer) else None
    if table := _tables[tokenizer]:
        pieces, is_known = table
        for token in set(ids[~is_known[ids]].tolist()):
            piece = _bytes_of(tokenizer.backend_tokenizer.id_to_token(token) or "")
            pieces[token] = piece.decode("latin-1")  # strings are joined faster than bytes
            if _text(piece) != _own_text(tokenizer, [token]):
                _tables[tokenizer] = None
                break
            is_known[token] = True
        else:
            return _text("".join(pieces[ids].tolist()).encode("latin-1"))
    return _own_text(tokenizer, ids.tolist())


def lead_ids(tokenizer: Any) -> list[int]:
    """Those of a short text, for others to follow."""
    if tokenizer not in _leads:
        _leads[tokenizer] = tokenizer.encode("a", add_special_tokens=False)
    return _leads[tokenizer]


def _joins_bytes(tokenizer: Any) -> bool:
    return all(
        getattr(type(tokenizer), name) is getattr(PreTrainedTokenizerFast, name)
        for name in ("decode", "_decode")
    ) and isinstance(tokenizer.backend_tokenizer.decoder, ByteLevel)


def _bytes_of(token: str) -> bytes:
    """An added token may have characters that stand for no byte, and is then plain text."""
    try:
        return bytes(map(_BYTES.__getitem__, token))
    except KeyError:
        return token.encode()


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _own_text(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
