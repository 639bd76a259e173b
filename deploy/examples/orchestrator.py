#!/usr/bin/env python3
"""Asks OpenAI each question on the command line, and takes up again whatever the enforcer parks.

Run it as root beside a daemon whose policy has `agents: {worker: {mode: metered, parked: on}}`. Each
request is sent by a worker under `enforcer run`, so that the limits apply to it.
"""

import json
import os
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

AGENT = "worker"
URL = "https://api.openai.com/v1/chat/completions"
SOCKET = os.environ.get("ENFORCER_RUN_DIR", "/run/enforcer") + "/control.sock"


def lines_for(request: object) -> Iterator[Any]:
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.connect(SOCKET)
        daemon.sendall(json.dumps(request).encode() + b"\n")
        for line in map(json.loads, daemon.makefile()):
            if "Err" in line:
                sys.exit(line["Err"])
            yield line.get("Ok", line)


def parked(errand: str, **arguments: object) -> Any:
    return next(lines_for({"parked": {errand: arguments}}))


def send(request: dict[str, Any]) -> bool:
    worker = ["enforcer", "run", "--agent", AGENT, "--", sys.executable, __file__, "--work"]
    return subprocess.run(worker, input=json.dumps(request), text=True, check=False).returncode == 0


def work(request: dict[str, Any]) -> None:
    headers = request["headers"] | {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    call = urllib.request.Request(request["url"], request["body"].encode(), headers)
    try:
        print(json.load(urllib.request.urlopen(call))["choices"][0]["message"]["content"])
    except urllib.error.HTTPError as error:
        sys.exit(f"not served: {error.read().decode()}")


def main(questions: list[str]) -> None:
    for question in questions:
        body = {"model": "gpt-4o", "messages": [{"role": "user", "content": question}]}
        send(
            {"url": URL, "headers": {"content-type": "application/json"}, "body": json.dumps(body)}
        )

    events = lines_for("events")
    while parked("list", agent=AGENT):
        next(
            it for it in events if it and it["event"] == "quota-available" and it["agent"] == AGENT
        )
        while item := parked("claim", agent=AGENT, ready=True):
            if not send(item["request"]):
                parked("release", id=item["id"])
                break
            parked("ack", id=item["id"])


if sys.argv[1:] == ["--work"]:
    work(json.load(sys.stdin))
else:
    main(sys.argv[1:])
