"""The API key, and how it is kept out of all that is written."""

import json
import os
from urllib.parse import quote

from enginegate.errors import InputError


class ApiKey:
    def __init__(self, variable: str) -> None:
        self.variable = variable
        self._value = os.environ.get(variable, "").strip()
        if not (self._value.isascii() and self._value.isprintable()):
            raise InputError(f"{variable} holds a character that no HTTP header can carry. Set it again.")

    def __bool__(self) -> bool:
        return bool(self._value)

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._value}"} if self else {}

    def hide(self, text: str) -> str:
        """Call it before shortening a text, or half a key could remain."""
        key = self._value
        escaped = json.dumps(key)[1:-1]
        spellings = {key, escaped, escaped.replace("/", "\\/"), repr(key)[1:-1], quote(key), quote(key, safe="")}
        for spelling in sorted(filter(None, spellings), key=len, reverse=True):
            text = text.replace(spelling, "[key]")
        return text
