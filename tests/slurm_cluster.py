"""A real SLURM of two nodes, for tests.

Its daemons run in network and process namespaces of their own. They can reach only loopback, and ending the
first process ends everything that the cluster started.
"""

import os
import re
import shutil
import socket
import subprocess
import time

from commands import TIMEOUT, child_environment

NODES = ("alpha", "beta")
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


def why_unavailable():
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"needs {', '.join(missing)} (Debian: slurm-wlm munge iproute2)"
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        return "needs root, to make namespaces"
    return None


def wait_for(condition, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return result


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        host = socket.gethostname().split(".")[0]
        settings = {
            "ClusterName": "tests",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmUser": "root",
            "AuthInfo": f"socket={folder}/munge,cred_expire=5",  # a requeued job is held this long
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "%n",
            "SlurmctldPidFile": folder / "controller.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "ProctrackType": "proctrack/linuxproc",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
            "SlurmdParameters": "config_overrides",  # believe the sizes below, whatever the machine has
            "MailProg": "/bin/true",
            "GresTypes": "gpu",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
        }
        lines = [f"{key}={value}" for key, value in settings.items()]
        for port, node in enumerate(NODES, 7001):
            address = f"NodeHostname={host} NodeAddr=127.0.0.1 Port={port}"
            lines.append(f"NodeName={node} {address} CPUs=8 RealMemory=100000 Gres=gpu:2")
        lines.append("PartitionName=all Nodes=ALL Default=YES PriorityTier=1 GraceTime=600")
        lines.append("PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF")
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")  # placeholders
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(64))

    def __enter__(self):
        script = f"""
            ip link set lo up
            ip address add 127.0.0.2/8 dev lo  # name look-ups fail while 127.0.0.1 is the only address
            munged --force --key-file=$PWD/key --socket=$PWD/munge --pid-file=$PWD/munge.pid \\
                --log-file=$PWD/munge.log --seed-file=$PWD/seed
            python -m command_server commands &
            slurmctld -D &
            for node in {" ".join(NODES)}; do mkdir $node; slurmd -D -N $node & done
            touch ready
            wait
        """
        with (self.folder / "log").open("w") as log:
            options = {"cwd": self.folder, "env": self._environment(child_environment()), "stdout": log, "stderr": log}
            self.daemons = subprocess.Popen([*UNSHARE, "bash", "-ec", script], **options)
        try:
            wait_for(lambda: all((self.folder / name).exists() for name in ("ready", "commands")), 30)
            wait_for(lambda: self.run("sinfo", "-h", "-p", "all", "-t", "idle", "-o", "%D") == str(len(NODES)), 60)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.daemons.kill()
        self.daemons.wait()

    def run(self, *command, env=os.environ):
        enter = ["nsenter", f"--net=/proc/{self.daemons.pid}/ns/net"]
        return subprocess.check_output([*enter, *map(str, command)], env=self._environment(env), text=True).strip()

    def field(self, job, name):
        return re.findall(rf"\b{name}=(\S+)", self.run("scontrol", "show", "job", job))

    def outcome(self, job):
        """Wait for the job, or for all tasks of an array, and return the states they ended in."""
        wait_for(lambda: not self.run("squeue", "-h", "-j", job))
        return self.field(job, "JobState")

    def _environment(self, base):
        return {**base, "SLURM_CONF": str(self.folder / "slurm.conf"), "COMMAND_SERVER": str(self.folder / "commands")}
