"""Starts the trainer by forking a process that has imported it, which spares each start seconds.

_warm_trainer.py serve SOCKET       import, and wait
_warm_trainer.py run SOCKET ARGS... stand in for one trainer: its output, SIGTERM and status
"""

import json
import os
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress


def serve(address):
    from tests.hook.trainers import hf_trainer

    hf_trainer.torch.optim.AdamW([hf_trainer.torch.ones(1)])  # It imports much of PyTorch.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server = socket.create_server(address, family=socket.AF_UNIX)
    while True:
        connection, _ = server.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _supervise(connection, hf_trainer.main)
        connection.close()


def _supervise(connection, main):
    message, (output,), *_ = socket.recv_fds(connection, 1 << 17, 1)
    arguments, environment = json.loads(message)
    if (trainer := os.fork()) == 0:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.environ.update(environment)
        os.chdir(environment["HOME"])
        try:
            main(arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def pass_signals():
        with suppress(OSError):
            while connection.recv(1):
                os.kill(trainer, signal.SIGTERM)
            os.kill(trainer, signal.SIGKILL)

    threading.Thread(target=pass_signals, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(trainer, 0)[1])
    with suppress(OSError):
        connection.send(bytes([status if status >= 0 else 128 - status]))
    os._exit(0)


def run(address, *arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [json.dumps([arguments, dict(os.environ)]).encode()], [1])
    signal.signal(signal.SIGTERM, lambda *_: connection.send(b"T"))
    sys.exit(connection.recv(1)[0])


if __name__ == "__main__":
    (serve if sys.argv[1] == "serve" else run)(*sys.argv[2:])
