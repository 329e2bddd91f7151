"""The text of each token, from the tokenizer file that a run folder keeps."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path

from tokenizers import Tokenizer

# Folders that lack the first may have the others.
_PLACES = ("tokenizer.json", "model/tokenizer.json", "checkpoints/*/*/description/tokenizer.json")
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LONGEST_JOIN = 64  # tokens; it bounds the work on a stretch of bytes that are no text


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._special_ids = {id for id, token in added.items() if token.special}
        self.special = {added[id].content for id in self._special_ids}
        # At the start of a text some tokenizers drop a space, so tokens are decoded after this.
        self._lead = tokenizer.encode("a", add_special_tokens=False).ids
        self._lead_length = len(self.text(self._lead))
        self._following = lru_cache(maxsize=2**17)(self._decode_following)

    def text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> Iterator[tuple[str, int]]:
        """Each token's text and 1, but tokens that share a character come with their count."""
        start = 0
        for end in range(1, len(ids) + 1):
            text = self._following(*ids[start:end])
            is_last = end in (len(ids), start + _LONGEST_JOIN)
            if not text.endswith(_UNFINISHED) or is_last or ids[end] in self._special_ids:
                yield text, end - start
                start = end

    def _decode_following(self, *ids: int) -> str:
        return self.text([*self._lead, *ids])[self._lead_length :]


def find_vocabulary(folder: Path) -> Vocabulary | None:
    for path in chain.from_iterable(map(folder.glob, _PLACES)):
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception:  # that library raises no narrower type
            continue
        tokenizer.no_padding()
        return Vocabulary(tokenizer)
    return None
