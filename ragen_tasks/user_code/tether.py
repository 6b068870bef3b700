"""`python tether.py PID PROGRAM ARG...` becomes the program, which ends with all its children when process PID does.

A server that hangs never notices that its input has closed. The caller must start this in a process group of its own.
"""

import os
import signal
import sys
import time

if __name__ == "__main__":
    owner, server = int(sys.argv[1]), os.getpid()
    if os.fork():
        os.execv(sys.argv[2], sys.argv[2:])
    os.closerange(0, 3)
    try:
        while os.getppid() == server:
            os.kill(owner, 0)
            time.sleep(0.2)
    finally:
        os.killpg(server, signal.SIGKILL)
