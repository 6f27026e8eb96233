"""Runs the commands of ``forked/magna-scale`` in forks of itself, which spares a SLURM task its imports."""

import atexit
import json
import os
import socket
import socketserver
import sys
from importlib import import_module

from magna_scale.cli import main


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


class Command(socketserver.StreamRequestHandler):
    def handle(self):
        for stream, descriptor in enumerate(socket.recv_fds(self.request, 1, 3)[1]):
            os.dup2(descriptor, stream)
        arguments, folder, environment = json.loads(self.rfile.readline())
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
        status = main(arguments)
        atexit._run_exitfuncs()  # a forked process runs none by itself
        sys.stdout.flush()
        self.wfile.write(bytes([status]))


if __name__ == "__main__":
    server = Server(sys.argv[1], Command)  # a command that comes during the imports waits
    import_module("fork_server")
    server.serve_forever()
