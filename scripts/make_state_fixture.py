#!/usr/bin/env python3
"""Has a released Tollgate write some state, and dumps it for tests/e2e/upgrade.rs.

usage: scripts/make_state_fixture.py BINARY tests/fixtures/VERSION
       scripts/with-postgres scripts/make_state_fixture.py BINARY tests/fixtures/VERSION

The directory must hold config.toml and store.key. STORE.sql is the dump, and STORE.json has the ids and
secrets that the binary gave out.
"""

import json
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

PATIENCE = 30
POSTGRES = os.environ.get("TOLLGATE_TEST_POSTGRES")


class Origin(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer("first")

    do_DELETE = do_GET

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        tools = [{"name": name, "description": "first"} for name in ["same", "changed"]]
        self.answer({"jsonrpc": "2.0", "id": 1, "result": {"tools": tools}})

    def answer(self, value: object) -> None:
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Tollgate:
    def __init__(self, binary: Path, fixture: Path, home: Path, origin_port: int) -> None:
        settings = [
            "proxy.listen = '127.0.0.1:0'",
            "admin.listen = '127.0.0.1:0'",
            f"upstream.connect_to.'api.test:80' = '127.0.0.1:{origin_port}'",
            f"store.key.file = '{fixture / 'store.key'}'",
            f"store.url = '{POSTGRES}'" if POSTGRES else "",
            (fixture / "config.toml").read_text(),
        ]
        (home / "config.toml").write_text("\n".join(settings))
        self.binary = binary
        self.env = {
            "HOME": str(home),
            "USER": "kim",
            "TOLLGATE_CONFIG": str(home / "config.toml"),
            "TOLLGATE_STATE_DIR": str(home / "state"),
        }

    def cli(self, *args: str) -> str:
        return subprocess.check_output([self.binary, *args], env=self.env, text=True, timeout=PATIENCE)

    def json(self, *args: str) -> Any:
        return json.loads(self.cli(*args, "--json"))

    def pending_approval(self) -> str:
        deadline = time.monotonic() + PATIENCE
        while not (approvals := self.json("approvals", "list")):
            assert time.monotonic() < deadline, "no call was held"
        return str(approvals[0]["id"])


def expect_ok(connection: socket.socket) -> None:
    with connection, connection.makefile("rb") as reader:
        reply = reader.read()
    assert reply.startswith(b"HTTP/1.1 200"), reply


def write_state(tollgate: Tollgate, proxy_port: int) -> dict[str, str]:
    run = tollgate.json("runs", "create", "--budget", "1")
    login = urlsplit(run["env"]["HTTP_PROXY"]).netloc.rpartition("@")[0]

    def send(method: str, path: str, body: str = "") -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", proxy_port), PATIENCE)
        content = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n" if body else ""
        connection.sendall(
            f"{method} http://api.test{path} HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n"
            f"{content}Proxy-Authorization: Basic {b64encode(login.encode()).decode()}\r\n\r\n{body}".encode()
        )
        return connection

    for path in ["/paid", "/paid", "/paid", "/same.json", "/changed.json"]:
        expect_ok(send("GET", path))
    expect_ok(send("POST", "/mcp", json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/list"})))
    held = send("DELETE", "/Items/1")
    grant = tollgate.pending_approval()
    tollgate.cli("approvals", "approve", grant, "--for-run")
    expect_ok(held)
    with send("PUT", "/settings"):
        pending = tollgate.pending_approval()
    stopped = tollgate.json("runs", "create")["id"]
    tollgate.cli("runs", "stop", stopped)
    token, revoked = (
        tollgate.json("tokens", "create", name, "--role", "approver") for name in ["lee", "max"]
    )
    tollgate.cli("tokens", "revoke", revoked["id"])
    return {
        "run": run["id"],
        "login": login,
        "stopped_run": stopped,
        "grant": grant,
        "pending": pending,
        "token": token["token"],
        "revoked_token": revoked["token"],
        "admin_token": tollgate.cli("token").strip(),
        "ca": Path(run["env"]["NODE_EXTRA_CA_CERTS"]).read_text(),
    }


def dump(home: Path) -> str:
    if POSTGRES:
        program = Path(os.environ["TOLLGATE_TEST_TOOLS"], "postgres/bin/pg_dump")
        text = subprocess.check_output([program, "--inserts", "--no-owner", POSTGRES], text=True)
    else:
        text = "\n".join(sqlite3.connect(home / "state/tollgate.db").iterdump())
    # Comments and psql's own commands.
    return "".join(f"{line}\n" for line in text.splitlines() if line and not line.startswith(("--", "\\")))


def main() -> None:
    binary, fixture = (Path(argument).resolve() for argument in sys.argv[1:])
    origin = HTTPServer(("127.0.0.1", 0), Origin)
    threading.Thread(target=origin.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory)
        tollgate = Tollgate(binary, fixture, home, origin.server_port)
        with subprocess.Popen(
            [binary, "serve"], env=tollgate.env, stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                listening = next(line for line in server.stderr or [] if "proxy listening" in line)
                facts = write_state(tollgate, int(listening.rpartition(":")[2]))
            finally:
                server.terminate()
        tollgate.cli("audit", "verify")
        name = "postgres" if POSTGRES else "sqlite"
        (fixture / f"{name}.sql").write_text(dump(home))
        (fixture / f"{name}.json").write_text(json.dumps(facts, indent=2) + "\n")


if __name__ == "__main__":
    main()
