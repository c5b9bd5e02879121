"""The last day of a waiver. Whatever looks like one is understood or refused, or the waiver would hold for ever."""

import contextlib
import re
from datetime import date, datetime

from enginegate.plan.clipping import clipped

_CHARACTERS_SHOWN = 60
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?)(?![a-z])"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_YEAR = r"(?:19\d\d|20[0-3]\d)"
"""Later ones are left out, since 2048 is more likely a length."""
_WHOLE_DATE = re.compile(
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|(?:19|20)\d{{6}}"
    rf"|{_DAY}[-. ]*(?:of )?{_MONTH}[-., ]*\d{{4}}|{_MONTH}[-. ]*{_DAY}[-, ]+\d{{4}})(?!\d)",
    re.I,
)
"""A date that can be read in only one way."""
_FORMATS = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%b %d %Y")
_LIKE_A_TIME = re.compile(
    rf"{_MONTH}|{_DAY}[-./ ]*(?:of )?{_MONTH}|\d\d?(?:st|nd|rd|th)\b|{_YEAR}(?!\d)|\d{{4}}[^\w ]\d"
    rf"|\d\d?[-/]\d|\d\d?\.\d\d?\.\d\d|\d\d?\.{_YEAR}|\d\d? \d\d? \d\d|\d{{6}}\b|\d{{8,}}"
    r"|(?:q[1-4]|h[12]|(?:fy|cw|ww?) ?\d\d|eo[dwmqy])(?![a-z0-9])"
    r"|(?:\d+ ?|(?:an?|one|two|three|four|six) )?(?:day|week|month|quarter|year|sprint)s?\b|\d+[dw]\b"
    r"|(?:today|tomorrow|tonight|(?:mon|tues|wednes|thurs|fri|satur|sun)day|spring|summer|autumn|fall|winter"
    r"|christmas|easter|new year)\b",
    re.I,
)
"""The start of a time that is no whole date. A version or a bug's number is not one."""
_ANNOUNCEMENT = re.compile(
    r"(?<![a-z])(?:unt?ill?|till?|expir(?:es?|ed|y|ing|ation)|exp|deadline|due(?! to)|sunset|ttl|ends|thru"
    r"|(?:valid|good|ok|waived?|skip(?:ped)?|xfail) (?:through|to|up to|before|for)"
    r"|(?:remove|delete|drop|fix|revisit|review|re-?check|re-?enable)(?: this| it| me)? (?:by|before|after|on|in)"
    r"|not after|no later than|through)(?![a-z])"
    # The words that may stand between it and the time.
    r"(?:[^\w#]|_|(?:the|end|start|beginning|of|on|at|in|by|is|after|date|next|this|early|mid|late|about)(?![a-z]))*",
    re.I,
)
_EVERYDAY_WORD = re.compile(r"(?:ends|thru|through|exp|due|fix|drop|review)(?![a-z])", re.I)
"""These also start phrases such as `ends in 1-2 tokens`, so only what has a year counts as a time after them."""
_WITH_A_YEAR = re.compile(rf"(?:{_MONTH}|q[1-4]|\d\d?[-/.]\d\d?)[-/., ]*{_YEAR}(?!\d)|{_YEAR}[-/.]\d", re.I)


def read_date(text: str) -> date:
    """The date that is the whole of a text, in parentheses or not."""
    bare = text.strip("()")
    if _WHOLE_DATE.fullmatch(bare):
        words = [word[:3] if word.isalpha() else word for word in re.findall(rf"(?i)\d+|{_MONTH}", bare)]
        for form in _FORMATS:
            with contextlib.suppress(ValueError):
                return datetime.strptime(" ".join(words), form).date()
    raise _not_a_date(text)


def expiry_within(prose: str) -> date | None:
    """The earliest expiry that a reason or a comment gives. `until the fix is merged` gives none."""
    prose = re.sub(r"\w+://[^\s,;)]+", "", prose)
    dates = []
    for announcement in _ANNOUNCEMENT.finditer(prose):
        rest = prose[announcement.end() :]
        clause = re.split(r"[,;)]", rest)[0]
        like_a_time = _WITH_A_YEAR if _EVERYDAY_WORD.match(announcement[0]) else _LIKE_A_TIME
        if whole := _WHOLE_DATE.match(rest):
            dates.append(read_date(whole[0]))
        elif like_a_time.match(rest) or _WHOLE_DATE.search(clause):
            raise _not_a_date(clause)
    return min(dates, default=None)


def _not_a_date(text: str) -> ValueError:
    return ValueError(
        f"the expiry '{clipped(text, _CHARACTERS_SHOWN)}' is not a date as YYYY-MM-DD. Write it as in UNTIL 2027-03-31."
    )
