"""Python imports this as it starts. The process hands its work to a fork of the server, and ends as that one does."""

import os
import sys


def hand_over(address):
    words = sys.orig_argv[1:]
    while words[:1] in (["-B"], ["-u"]):
        del words[0]
    if not words or not (words[0] == "-m" or words[0].endswith(".py")):
        return

    import json
    import signal
    import socket

    order = {"words": words, "path": sys.path, "variables": dict(os.environ), "cwd": os.getcwd()}  # noqa: PTH109
    order["dont_write_bytecode"] = sys.dont_write_bytecode
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps(order).encode() + b"\n")
        code = int(server.recv(16) or 1)
    os._exit(code if code >= 0 else 128 - code)


if "TESTS_FORK_SERVER" in os.environ:
    hand_over(os.environ["TESTS_FORK_SERVER"])
