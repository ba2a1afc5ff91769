"""Throw-away hosts that can be lost and brought back: network namespaces on one switch. Needs root.

No route leads anywhere else. The hosts share this machine's files, as a cluster shares its storage.
"""

import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

RSH = Path(__file__).with_name("rsh")
RSH_SERVER = """
import socketserver, subprocess

class Shell(socketserver.StreamRequestHandler):
    def handle(self):
        subprocess.run(self.rfile.readline(), shell=True, stdout=self.request, stderr=self.request)

socketserver.ThreadingTCPServer.allow_reuse_address = True
server = socketserver.ThreadingTCPServer(("", 2222), Shell)
print(flush=True)
server.serve_forever()
"""


def _ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Hosts:
    """A host named `login`, and those named. With `unshared`, each has a folder of its own at that path."""

    def __init__(self, *names, unshared=None):
        self.names, self._unshared = names, unshared
        self.address = {name: f"10.77.0.{number}" for number, name in enumerate([*names, "login"], 1)}
        prefix = f"tfglow-{uuid.uuid4().hex[:8]}"
        self._space = {name: f"{prefix}-{name}" for name in [*self.address, "switch"]}
        self._servers = {}

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _build(self):
        for space in self._space.values():
            _ip("netns", "add", space)
        switch = self._space["switch"]
        _ip("-n", switch, "link", "add", "hub", "up", "type", "bridge")
        for name, address in self.address.items():
            space = self._space[name]
            _ip("-n", switch, "link", "add", name, "up", "type", "veth", "peer", "eth0", "netns", space)
            _ip("-n", space, "addr", "add", f"{address}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                _ip("-n", space, "link", "set", interface, "up")
            self.restore(name)

    def __exit__(self, *_):
        for name, space in self._space.items():
            with suppress(subprocess.CalledProcessError):
                self.kill(name)
                _ip("netns", "del", space)

    def on(self, name):
        """Return the words that run a command on this host."""
        own_disk = f"mount -t tmpfs none '{self._unshared}' && " if self._unshared else ""
        script = f'{own_disk}hostname {name} && exec "$@"'
        return ["ip", "netns", "exec", self._space[name], "unshare", "--uts", "sh", "-c", script, "-"]

    def launch(self, ranks, on="login"):
        """Return the start of a `tfglow launch` command that offers one rank on each host."""
        hosts = ",".join(self.address[name] for name in self.names)
        options = ["-n", str(ranks), "-H", hosts, "--mpiexec", f"mpiexec --mca plm_rsh_agent '{RSH}'"]
        return [*self.on(on), sys.executable, "-m", "tfglow", "launch", *options]

    def processes(self, name):
        """Return what runs on a host, apart from its rsh server."""
        server, found = self._servers.get(name), []
        for pid in map(int, _ip("netns", "pids", self._space[name]).split()):
            with suppress(psutil.Error):
                if not (server and pid == server.pid):
                    found.append(psutil.Process(pid))
        return found

    def cut(self, name):
        """Drop all its packets, with no word to either side. Its processes go on, and still see the files."""
        _ip("-n", self._space["switch"], "link", "set", name, "nomaster")

    def kill(self, name):
        """Kill all its processes. Unless it is cut off first, the other hosts see their connections close."""
        processes = self.processes(name)
        for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none of them reports another's death
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(number)
        if name in self._servers:
            with self._servers.pop(name) as server:
                server.kill()

    def restore(self, name):
        _ip("-n", self._space["switch"], "link", "set", name, "master", "hub")
        if name not in self._servers:
            command = [*self.on(name), sys.executable, "-S", "-c", RSH_SERVER]
            self._servers[name] = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
            self._servers[name].stdout.readline()
