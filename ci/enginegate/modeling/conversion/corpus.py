"""The texts on which two tokenizers are compared. The same vocabularies always give the same texts."""

import itertools
import random
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeVar

T = TypeVar("T")

BROKEN_CHARACTER = "\ufffd"
"""What part of a character decodes to."""
_PER_LINE = 64
"""So many words or characters go into one text, which is far quicker to encode than each of them alone."""
_LONGEST_RUN = 130
"""Of one character. Vocabularies hold runs of up to 128, and a very long one can overflow a server's stack."""
_UNICODE = unicodedata.ucd_3_2_0
"""Every Python has these tables, and every tokenizer agrees on what is in them."""
_UNUSABLE = ("Cn", "Cs", "Co")
"""The categories of unassigned code points, surrogates and private use."""
_LARGE_BLOCKS = (range(0x3400, 0xA000), range(0xAC00, 0xD7A4), range(0x20000, 0x2A6E0))
"""Ideographs and Hangul syllables, of which a sample will do."""
_LARGE_BLOCK_STRIDE = 37
_LAST_CODE_POINT = 0x2FFFF
_FORMS: tuple[Literal["NFC", "NFD", "NFKC", "NFKD"], ...] = ("NFC", "NFD", "NFKC", "NFKD")

_CASE = (
    "a",
    "The ferry leaves at noon, and returns by dusk.",
    "iPhone McDonald eBay JavaScript macOS YouTube PhD LaTeX",
    "HTTPServer parseXMLFile getID snake_case SCREAMING_CASE kebab-case",
    "I'm sure he'd say they're late; we've won, she'll go, it's so, don't. I'M SURE HE'D SAY IT'S SO. It\u2019s",
)
_DIGITS = (
    "1 12 123 1234 12345 123456 1234567 12345678901234567890",
    "3.14159 1,000,000 -42 +7 1e-9 0x1F 007 50% $19.99 2024-02-29 23:59:01 192.0.2.1",
    "a1 1a A4 mp3 x86_64 2nd 1990s  12   345\n6\t78",
    "\u0661\u0662\u0663\u0664 \u0967\u0968\u0969 \uff11\uff12\uff13 x\u00b2 \u00bd \u2167 \u2460",
)
_SCRIPTS = (
    "Größere Bäume, déjà vu, mañana, İstanbul, Łódź, Việt Nam",
    "Паром уходит в полдень. Καλημέρα κόσμε",
    "渡轮中午出发。フェリーは正午に出ます。 배는 정오에 떠납니다",
    "تغادر العبارة ظهرًا שלום עולם",
    "नौका दोपहर में जाती है เรือออกตอนเที่ยง வணக்கம் ሰላም",
    "abc漢字def дни42cat",
    "\U0001f600 \U0001f44d\U0001f3fd \U0001f469\u200d\U0001f52c \U0001f1ef\U0001f1f5 \u2764\ufe0f ok\U0001f680go",
)
_WITH_OTHER_FORMS = "café Ångström \ufb01ne \u212b \uff21\uff42 \u2122 \u2026 한글 が \u1e69"
_CODE = (
    'def area(r):\n    if r <= 0:\n        raise ValueError("r")\n\treturn 3.14 * r ** 2  # ok\n',
    "for (int i = 0; i < n; ++i) {\r\n  a[i]->b += c::d(&e);\r\n}\r\n",
    '{"id": 7, "tags": ["a", "b"], "next": null}',
    '<p class="x">1 &lt; 2</p><!-- note --><br/>',
    "https://example.org/a/b?c=d&e=%20#f me@example.org C:\\dir\\file /usr/bin\n//\n",
    "# Title\n\n- **bold** `code`\n\n```sh\nls -la | wc\n```\n$\\frac{a}{b}$",
    "Wait ... what ?! No , it is n't . He 's here ; ( yes ) \u201cso\u201d \u2014 ``so''",
)
_SPACES = (" ", "  ", "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000", "\u200b", "\u2581", "\ufeff")


def everyday_texts(added: Iterable[str]) -> list[str]:
    """A few short texts of each kind, for a tokenizer that is slow to ask. `added` are tokens to put in them."""
    texts = [*_CASE, *_DIGITS, *_SCRIPTS, *_CODE, " a", "a ", "\na\n", "a".join(("", *_SPACES, ""))]
    texts += [unicodedata.normalize(form, _WITH_OTHER_FORMS) for form in _FORMS]
    texts += [f"a{token}b {token} c" for token in added]
    return texts


def wide_texts(pieces: Sequence[str], added: Sequence[str]) -> list[str]:
    """The rest of the corpus. `pieces` are the texts of the ordinary tokens, and `added` those of the others."""
    texts = [*_recased(), *_numbers(), *_white_space(), *_characters(), *_around(added), *_of_pieces(pieces)]
    return list(dict.fromkeys(filter(None, texts)))


def in_groups(items: Sequence[T], size: int = _PER_LINE) -> Iterator[Sequence[T]]:
    for start in range(0, len(items), size):
        yield items[start : start + size]


def completions(piece: bytes) -> Iterator[str]:
    """Texts that hold a token which starts or ends within a character.

    There are several, since the bytes that are put beside it may merge with its own first.
    """
    continuing = len(piece) - len(piece.lstrip(bytes(range(0x80, 0xC0))))
    starts = {1: (b"\xc3", b"\xe4\xb8", b"\xea\x99"), 2: (b"\xe4", b"\xea", b"\xf0\x9f"), 3: (b"\xf0", b"\xf1")}
    for start, filler in itertools.product(starts.get(continuing, (b"",)), (b"\x81", b"\x9d", b"\xa7", b"\xbe")):
        for missing in range(4):
            text = (start + piece + filler * missing).decode(errors="replace")
            if BROKEN_CHARACTER not in text:
                yield text
                break


def _recased() -> Iterator[str]:
    for text in (*_CASE, *_SCRIPTS, *_CODE):
        yield from (text.upper(), text.lower(), text.title(), text.swapcase())
        yield from (unicodedata.normalize(form, text) for form in _FORMS)
    for first in string.ascii_letters:
        yield " ".join(first + second for second in string.ascii_letters)


def _numbers() -> Iterator[str]:
    draw = random.Random(0)
    for length in range(1, 21):
        digits = "".join(draw.choices(string.digits, k=length))
        yield from (digits, f"a{digits}b {digits}.{digits},  {digits}\n{digits}")
    for group in in_groups(range(1100)):
        yield " ".join(map(str, group))


def _white_space() -> Iterator[str]:
    for space in _SPACES:
        yield from (space, f"{space}a", f"a{space}")
        yield "".join(f"{left}{space}{right}" for left, right in itertools.product("aZ1.漢", repeat=2))
        yield "a".join(space + other for other in _SPACES)
    for character in " \t\n-=.a0":
        for length in (*range(2, 34), _LONGEST_RUN):
            yield f"b{character * length}b"
    for mark in string.punctuation:
        yield " ".join(f"{mark}{other} a{mark}{other}\n" for other in string.punctuation)


def _characters() -> Iterator[str]:
    """Nearly every character, alone and within a word."""
    characters = []
    for point in range(_LAST_CODE_POINT + 1):
        character = chr(point)
        if _UNICODE.category(character) in _UNUSABLE:
            continue
        if point % _LARGE_BLOCK_STRIDE and any(point in block for block in _LARGE_BLOCKS):
            continue
        characters.append(character)
    for group in in_groups(characters):
        yield " ".join(f"{character} e{character}s" for character in group)


def _around(added: Sequence[str]) -> Iterator[str]:
    """An added token may swallow the space beside it, match only a whole word, or match in any letter case."""
    for token in added:
        yield token
        yield f"a{token}b {token} c  {token}\n{token}{token} {token.swapcase()} {token[:-1]}"


def _of_pieces(pieces: Sequence[str]) -> Iterator[str]:
    """Each piece alone, and joined to another: some tokenizers look a whole word up before they try any merge."""
    words = []
    others = []
    for piece in pieces:
        if re.fullmatch(r" ?[^\W_]+", piece):
            words.append(piece)
        else:
            others.append(piece)
    # A line break parts two words in any tokenizer, but may become one token with punctuation or white space.
    yield from others
    for lines in (words, _in_pairs(words), _in_pairs(others)):
        yield from map("\n".join, in_groups(lines))


def _in_pairs(pieces: Sequence[str]) -> list[str]:
    partners = random.Random(0).sample(pieces, len(pieces))
    return [piece + partner.removeprefix(" ") for piece, partner in zip(pieces, partners, strict=True)]
