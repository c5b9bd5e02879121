"""JSON over HTTP to one server. No error that leaves here holds the API key."""

from typing import Any

import httpx

from enginegate.backends.openai.key import ApiKey
from enginegate.errors import SetupError

QUICK_SECONDS = 30.0
"""To connect, and to answer a GET. A completion may take as long as its case allows."""
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Refused(Exception):
    """The server answered, but not with a result."""


class NoAnswer(Exception):
    """The connection failed."""


class Client:
    def __init__(self, url: str, key: ApiKey) -> None:
        self.url, self.key = url, key
        self._http = httpx.Client(
            base_url=url,
            headers=key.headers(),
            follow_redirects=False,
            # A proxy has no business with a local server, or with its key.
            trust_env=httpx.URL(url).host not in _LOOPBACK,
            # A batch needs a connection for each request, and servers close idle ones at any moment.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            timeout=httpx.Timeout(None, connect=QUICK_SECONDS),
        )

    def get(self, path: str) -> Any:
        return self._json(self._send("GET", path, timeout=QUICK_SECONDS))

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self._json(self._send("POST", path, json=body))

    def status(self, path: str, seconds: float) -> int:
        return self._send("GET", path, timeout=seconds).status_code

    def close(self) -> None:
        self._http.close()

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self._http.request(method, path, **options)
        except httpx.RequestError as error:
            raise NoAnswer(self.key.hide(f"{self.url}{path} did not answer ({error})")) from None
        if response.status_code in (401, 403):
            fix = f"Check the key in {self.key.variable}" if self.key else f"Put its API key in {self.key.variable}"
            raise SetupError(f"{self.url} refused the request with HTTP {response.status_code}. {fix}.")
        if response.is_redirect:
            target = self.key.hide(response.headers.get("location", "")).partition("?")[0]
            raise SetupError(f"{self.url}{path} redirects to {target}, which is not followed. Give the final URL.")
        return response

    def _json(self, response: httpx.Response) -> Any:
        try:
            if response.is_success:
                return response.json()
        except ValueError:
            pass
        said = " ".join(self.key.hide(response.text).split())[:400]
        raise Refused(f"HTTP {response.status_code} from {response.url.path}: {said}")
