"""A loopback proxy that does to requests what a busy gateway does."""

import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class Proxy(ThreadingHTTPServer):
    """`rule(path, number)` gives what to do with the proxy's request of that number, counting completions from 1.

    That is None to pass it on, a status or (status, headers) to answer with, "drop" to close the connection at once,
    or "cut" or "cut unannounced" to send half the answer with or without its length.
    """

    request_queue_size = 256

    def __init__(self, target, rule=lambda path, number: None, room=None, certificate=None):
        super().__init__(("127.0.0.1", 0), Relay)
        self.rule, self.room = rule, room
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        self.upstream = httpx.Client(base_url=target, trust_env=False, timeout=600)
        self.lock, self.completions, self.running, self.most_running, self.shed = threading.Lock(), 0, 0, 0, 0
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def admit(self, path):
        with self.lock:
            is_completion = path.startswith(("/v1/completions", "/completion"))
            self.completions += is_completion
            action = self.rule(path, self.completions if is_completion else 0)
            if action is None and self.running == self.room:
                action = 429
            self.shed += action is not None
            if action in (None, "cut", "cut unannounced"):
                self.running += 1
                self.most_running = max(self.most_running, self.running)
            return action


class Relay(BaseHTTPRequestHandler):
    def do_POST(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        action = proxy.admit(self.path)
        if action == "drop":
            return
        if isinstance(action, int | tuple):
            status, headers = action if isinstance(action, tuple) else (action, {})
            self.reply(status, b"busy", headers | {"Content-Length": 4})
            return
        try:
            headers = {"Content-Type": "application/json"}
            answer = proxy.upstream.request(self.command, self.path, content=body, headers=headers)
            status, content = answer.status_code, answer.content
        except httpx.TransportError:
            status, content = 502, b"bad gateway"
        with proxy.lock:
            proxy.running -= 1
        length = {} if action == "cut unannounced" else {"Content-Length": len(content)}
        self.reply(status, content[: len(content) // 2] if action else content, length)

    do_GET = do_POST

    def reply(self, status, content, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
