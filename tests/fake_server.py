"""An OpenAI-style server whose every reply a test scripts. As a program it stands in for an engine."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

# As an engine, it misbehaves on a request with one of these as its max_tokens.
TOKENS_THAT_KILL = 13
TOKENS_THAT_KILL_IF_FRAGILE = 3
TOKENS_THAT_HANG = 14


def event(payload):
    return f"data: {json.dumps(payload)}\n\n".encode()


def delta(finish_reason=None, **fields):
    return event({"id": "reply-1", "choices": [{"delta": fields, "finish_reason": finish_reason}]})


def usage(output_tokens, prompt_tokens=None, **more):
    return event(
        {"choices": [], "usage": {"completion_tokens": output_tokens, "prompt_tokens": prompt_tokens, **more}}
    )


DONE = b"data: [DONE]\n\n"


def whole_reply(handler, body, number):
    handler.stream(0.1, *[delta(content=" the"), 0.04] * body["max_tokens"])
    handler.stream(delta("length"), usage(body["max_tokens"]), DONE)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        page = self.server.pages.get(self.path)
        if page is None:
            self.answer(404, "")
        else:
            self.answer(200, page() if callable(page) else page)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.bodies.append(body)
            self.server.headers.append(self.headers)
            number = len(self.server.bodies)
        self.streaming = False
        try:
            self.server.script(self, body, number)
            if self.streaming and not self.close_connection:
                self.wfile.write(b"0\r\n\r\n")
        except OSError:
            self.close_connection = True

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def stream(self, *steps):
        """Bytes are sent as one HTTP chunk; a number is a pause in seconds."""
        if not self.streaming:
            self.streaming = True
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
        for step in steps:
            if isinstance(step, bytes):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(step), step))
            else:
                time.sleep(step)

    def hang_up(self):
        self.close_connection = True


class FakeServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, script=whole_reply, pages=None, tls=None, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.script = script
        self.bodies = []
        self.headers = []
        self.lock = threading.Lock()
        self.pages = {"/v1/models": json.dumps({"data": [{"id": "fake"}]})} | (pages or {})
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *request):
        if not isinstance(sys.exception(), ConnectionError):  # a client may leave at any time
            super().handle_error(*request)

    @property
    def prompts(self):
        return [body.get("prompt") or body["messages"][0]["content"] for body in self.bodies]


def _as_engine(argv):
    """Runs as an engine, and adds a line to FAKE_STARTS. Like vLLM it has a child, in another session."""
    core = subprocess.Popen(["sleep", "600"], start_new_session=True)
    starts = Path(os.environ["FAKE_STARTS"])
    with starts.open("a") as file:
        cards = os.environ.get("CUDA_VISIBLE_DEVICES")
        print(json.dumps({"argv": argv, "pids": [os.getpid(), core.pid], "cards": cards}), file=file)
    if "--die" in argv:
        sys.exit(f"ValueError: No available memory for the cache blocks {os.environ.get('HF_TOKEN', '')}")

    def script(handler, body, number):
        fragile = "--fragile" in argv and starts.with_name("fragile").exists()
        tokens = body["max_tokens"]
        if tokens == TOKENS_THAT_KILL or (fragile and tokens == TOKENS_THAT_KILL_IF_FRAGILE):
            os._exit(9)
        if tokens == TOKENS_THAT_HANG or ("--stall-first" in argv and number == 1):
            print("hanging")
            time.sleep(600)
        # Slow enough that a test can send a signal while the job runs.
        handler.stream(0.3, *[delta(content=" the"), max(0.04, 0.3 / tokens)] * tokens)
        handler.stream(delta("length"), usage(tokens), DONE)

    port = int(argv[argv.index("--port") + 1])
    if "--lose-first-port" in argv and len(starts.read_text().splitlines()) == 1:
        _squatter = socket.create_server(("127.0.0.1", port))
    pages = {} if "--never-ready" in argv else {"/health": "", "/version": '{"version": "0.0.fake"}'}
    FakeServer(script, pages, port=port).serve_forever()


if __name__ == "__main__":
    _as_engine(sys.argv[1:])
