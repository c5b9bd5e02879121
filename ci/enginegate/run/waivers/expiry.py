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
_NUMBER_OF_A_MONTH = r"(?:0[1-9]|1[0-2])"
_LIKE_A_TIME = re.compile(
    rf"{_MONTH}|{_DAY}[-./ ]*(?:of )?{_MONTH}|{_DAY}[-./ ]+\w+[-., ]+{_YEAR}|\d\d?(?:st|nd|rd|th)(?! ?\w)"
    rf"|{_YEAR}(?!\d)|\d{{4}}[^\w ]\d|\d\d?[-/]\d|\d\d?\.\d\d?\.\d\d|\d\d?\.{_YEAR}|\d\d? \d\d? \d\d|\d{{8,}}"
    rf"|(?:{_YEAR}{_NUMBER_OF_A_MONTH}|\d\d{_NUMBER_OF_A_MONTH}[0-3]\d)\b"
    r"|(?:q[1-4]|h[12]|(?:fy|cw|ww?) ?\d\d|eo[dwmqy])\b"
    r"|(?:\d+ ?|(?:an?|one|two|three|four|six) )?(?:day|week|month|quarter|year|sprint)s?\b|\d+[dw]\b"
    r"|(?:today|tomorrow|tonight|(?:mon|tues|wednes|thurs|fri|satur|sun)day|spring|summer|autumn|winter"
    r"|christmas|easter|new year)\b",
    re.I,
)
"""The start of a time that is no whole date. A version or a bug's number is not one."""
_WITH_A_YEAR = re.compile(rf"(?:{_MONTH}|q[1-4]|\d\d?[-/.]\d\d?)[-/., ]*{_YEAR}(?!\d)|{_YEAR}[-/]\d", re.I)
_BETWEEN = (
    r"(?![a-z])(?:[^\w#]|_|(?:the|end|start|beginning|of|on|at|in|by|is|after|date|next|this|early|mid|late|about)"
    r"(?![a-z]))*"
)
"""The words that may stand between an announcement and its time."""
_ANNOUNCEMENT = re.compile(
    r"(?<![a-z])(?:unt?ill?|till?|expir(?:es?|y|ation)|deadline|sunset|ttl|not after|no later than"
    r"|(?:valid|good|ok|waived?|skip(?:ped)?|xfail) (?:through|thru|to|up to|before|for)"
    rf"|(?:remove|delete|revisit|re-?check|re-?enable)(?: this| it| me)? (?:by|before|after|on|in)){_BETWEEN}",
    re.I,
)
_EVERYDAY_ANNOUNCEMENT = re.compile(
    r"[(,;#] ?(?:ends?|through|thru|exp|expired|expiring|due|up to|at most|at the latest|latest"
    rf"|(?:drop|fix|review)(?: this| it| me)? (?:by|before|after|on)){_BETWEEN}",
    re.I,
)
"""These words have other uses, as in `accuracy drop after 2026-11-02`. So they must start a phrase, and need a year."""
_ABOUT_THE_PAST = re.compile(r"\b(?:since|from|filed|seen)\b.*", re.I)
_URL = re.compile(r"\w+://[^\s,;)]+?(?=until |[\s,;)]|$)", re.I)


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
    prose = _URL.sub("", prose)
    dates = []
    for announcements, like_a_time in ((_ANNOUNCEMENT, _LIKE_A_TIME), (_EVERYDAY_ANNOUNCEMENT, _WITH_A_YEAR)):
        for announcement in announcements.finditer(prose):
            rest = prose[announcement.end() :]
            clause = re.split(r"[,;)]", rest)[0]
            has_a_later_date = announcements is _ANNOUNCEMENT and _WHOLE_DATE.search(_ABOUT_THE_PAST.sub("", clause))
            if whole := _WHOLE_DATE.match(rest):
                dates.append(read_date(whole[0]))
            elif like_a_time.match(rest) or has_a_later_date:
                raise _not_a_date(clause)
    return min(dates, default=None)


def _not_a_date(text: str) -> ValueError:
    return ValueError(
        f"the expiry '{clipped(text, _CHARACTERS_SHOWN)}' is not a date as YYYY-MM-DD. Write it as in UNTIL 2027-03-31."
    )
