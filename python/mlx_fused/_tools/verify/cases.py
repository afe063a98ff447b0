"""The one list of cases that every back end has to pass, in every dtype and on every path."""

from ..families import gathered
from .case import Case

CASES = [
    Case(op, name, check)
    for op, groups in gathered("cases", "CASES").items()
    for group in groups
    for name, check in group()
]
