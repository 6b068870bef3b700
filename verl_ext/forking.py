"""`python -m verl_ext.forking`, which configs saved by release 0.1.0 name as Ray's `py_executable`."""

import sys

from verl_ext.cpu.forking import main

if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
