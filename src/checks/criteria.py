"""Runs a workflow's success criteria, which come on standard input."""

import sys
import traceback

names: dict[str, object] = {"__name__": "criteria"}
try:
    exec(compile(sys.stdin.buffer.read(), "criteria", "exec"), names)  # noqa: S102
except BaseException as error:  # noqa: BLE001 - even `sys.exit(0)` must not pass
    frames = error.__traceback__
    traceback.print_exception(type(error), error, frames.tb_next if frames else None)
    sys.exit(1)
result = names.get("result")
if result is not True:
    wrong = f"must set `result` to True or False, not {result!r}"
    sys.exit("The criteria " + ("are not met." if result is False else wrong))
