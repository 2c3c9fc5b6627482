"""A web server for the cluster tests: keeps what is POSTed, and serves /var/served to those with its token."""

import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def answer(self, code: int, body: bytes = b"") -> None:
        self.send_response(code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self) -> None:
        with Path("/var/received").open("ab") as received:
            received.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\n")
        self.answer(204)

    def do_GET(self) -> None:
        file = Path("/var/served", Path(self.path).name)
        if file.suffix == ".yaml" and self.headers["Authorization"] != "Bearer fetch-token":
            self.answer(401)
        elif file.is_file():
            self.answer(200, file.read_bytes())
        else:
            self.answer(404)


def main(port: str, *certificate_and_key: str) -> None:
    server = ThreadingHTTPServer(("", int(port)), Handler)
    if certificate_and_key:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*certificate_and_key)
        server.socket = context.wrap_socket(server.socket, server_side=True)
    server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
