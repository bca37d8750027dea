"""What a word is. It is decided here and not by the database, so that SQLite and PostgreSQL find the same things."""

import re
import unicodedata

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: scripts that are searched by pairs of characters.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af"
_RUN = re.compile(f"[{_UNSPACED}]+")
_WORD = re.compile(r"[^\W_]+")
_ASCII_GAPS = {code: " " for code in range(128) if not chr(code).isalnum()}
_LONGEST = 40
_PIECE = re.compile(r".{1,500000}[^ \t\n,]*", re.DOTALL)
_SEPARATORS = re.compile(r"[\s\x00\ud800-\udfff]+")


def folded(text: str) -> str:
    """Without case, and with one spelling for composed, wide and other equivalent characters."""
    return unicodedata.normalize("NFKC", text).casefold()


def terms_of(query: str) -> list[str]:
    """What a text must hold, each literally, to answer `query`."""
    return list(dict.fromkeys(filter(None, _SEPARATORS.split(folded(query)))))


def holds(text: str, terms: list[str]) -> bool:
    text = folded(text)
    return all(term in text for term in terms)


def words_of(text: str) -> list[str]:
    """The distinct words of a text. It is read in pieces, since a list of all its words takes ten times its size."""
    distinct: dict[str, None] = {}
    for piece in _PIECE.finditer(text):
        distinct |= dict.fromkeys(_split(folded(piece[0])))
    return list({word[:_LONGEST]: None for word in distinct})


def _split(text: str) -> list[str]:
    if text.isascii():
        return text.translate(_ASCII_GAPS).split()
    pairs = [run[i : i + 2] for run in _RUN.findall(text) for i in range(len(run))]
    return _WORD.findall(_RUN.sub(" ", text)) + pairs


def needed_words(terms: list[str]) -> tuple[list[str], list[str]]:
    """The words that a text with all of `terms` has, and the starts of further words."""
    whole, starts = [], []
    for term in terms:
        spaced = _RUN.sub(" ", term)
        words = [word[:_LONGEST] for word in _WORD.findall(spaced)]
        if spaced[-1].isalnum():
            starts.append(words.pop())
        whole += words
        for run in _RUN.findall(term):
            whole += (run[i : i + 2] for i in range(len(run) - 1))
            starts += [run] if len(run) == 1 else []
    if whole or any(len(start) > 2 for start in starts):
        # One or two letters start so many words that looking them up costs more than it saves.
        starts = [start for start in starts if len(start) > 2]
    return list(dict.fromkeys(whole)), list(dict.fromkeys(starts))
