"""Splitting texts and queries into words. We do it ourselves, so that SQLite and PostgreSQL find the same things."""

import re
import unicodedata
from collections.abc import Iterator

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: scripts that are searched by pairs of characters.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af"
_UNSPACED_STRETCH = re.compile(f"[{_UNSPACED}]+")
_WORD = re.compile(r"[^\W_]+")
_ASCII_GAPS = {code: " " for code in range(128) if not chr(code).isalnum()}
_LONGEST_WORD = 40
_PIECE, _OVERLAP = 500_000, 6_000  # In characters. The overlap is longer than any term, even when it is folded.
_SEPARATORS = re.compile(r"[\s\x00\ud800-\udfff]+")


def folded(text: str) -> str:
    """Without case, and with one spelling for composed, wide and other equivalent characters."""
    return unicodedata.normalize("NFKC", text).casefold()


def terms_of(query: str) -> list[str]:
    """The strings that a text must all contain to match `query`."""
    return list(dict.fromkeys(filter(None, _SEPARATORS.split(folded(query)))))


def folded_pieces(text: str) -> Iterator[tuple[int, str]]:
    """Overlapping pieces of a text, folded, with their positions. To fold it whole takes over ten times its size."""
    for start in range(0, len(text), _PIECE):
        yield start, folded(text[start : start + _PIECE + _OVERLAP])


def has_terms(text: str, terms: list[str]) -> bool:
    for _start, piece in folded_pieces(text):
        if not (terms := [term for term in terms if term not in piece]):
            break
    return not terms


def words_of(text: str, at_most: int) -> list[str] | None:
    """The distinct words of a text, or None if there are more than `at_most`."""
    distinct: dict[str, None] = {}
    for _start, piece in folded_pieces(text):
        distinct |= {word[:_LONGEST_WORD]: None for word in dict.fromkeys(_split(piece))}
        if len(distinct) > at_most:
            return None
    return list(distinct)


def _split(text: str) -> list[str]:
    if text.isascii():
        return text.translate(_ASCII_GAPS).split()
    pairs = [stretch[i : i + 2] for stretch in _UNSPACED_STRETCH.findall(text) for i in range(len(stretch))]
    return _WORD.findall(_UNSPACED_STRETCH.sub(" ", text)) + pairs


def needed_words(terms: list[str]) -> tuple[list[str], list[str]]:
    """What to ask the index for: the words, and the prefixes of words, that a text with all of `terms` has.

    The last word of a term is a prefix, because the word in the text may go on.
    """
    whole, prefixes = [], []
    for term in terms:
        spaced = _UNSPACED_STRETCH.sub(" ", term)
        words = [word[:_LONGEST_WORD] for word in _WORD.findall(spaced)]
        if spaced[-1].isalnum():
            prefixes.append(words.pop())
        whole += words
        for stretch in _UNSPACED_STRETCH.findall(term):
            whole += (stretch[i : i + 2] for i in range(len(stretch) - 1))
            if len(stretch) == 1:
                prefixes.append(stretch)
    if whole or any(len(prefix) > 2 for prefix in prefixes):
        # One or two letters start so many words that looking them up costs more than it saves.
        prefixes = [prefix for prefix in prefixes if len(prefix) > 2]
    return list(dict.fromkeys(whole)), list(dict.fromkeys(prefixes))
