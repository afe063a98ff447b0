"""Stands in for xcrun, and records its arguments as lines of JSON.

usage: xcrun.py LOG {works|no-metal} ARGUMENT...
"""

import json
import sys
from pathlib import Path

log, mode, *arguments = sys.argv[1:]
if "metal" not in arguments:
    sys.exit(1)
with open(log, "a") as file:
    print(json.dumps(arguments), file=file)
if mode != "works":
    sys.exit('xcrun: error: unable to find utility "metal", not a developer tool or in PATH')

# Passing the input on shows what went into the library.
source = next(Path(word) for word in arguments if word.endswith((".metal", ".air")))
Path(arguments[arguments.index("-o") + 1]).write_bytes(source.read_bytes())
