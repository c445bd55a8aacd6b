"""Becomes a command that, as on macOS, cannot adopt orphans. usage: no_subreaper.py COMMAND.."""

import ctypes
import os
import platform
import struct
import sys

PRCTL = {"x86_64": 157, "aarch64": 167}[platform.machine()]
SET_SECCOMP, SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVS = 22, 36, 38
LOAD, IF_EQUAL, RETURN, ALLOW, FAIL_WITH_EINVAL = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50016

steps = [
    (LOAD, 0, 0, 0),
    (IF_EQUAL, 0, 3, PRCTL),
    (LOAD, 0, 0, 16),
    (IF_EQUAL, 0, 1, SET_CHILD_SUBREAPER),
    (RETURN, 0, 0, FAIL_WITH_EINVAL),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
assert prctl(SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
assert prctl(SET_SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
assert prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0) == -1
os.execvp(sys.argv[1], sys.argv[1:])
