"""Finds the linear layers of a program, fuses them, and runs the result."""

from linfuse.graph._executor import Executor, Statistics
from linfuse.graph._graph import Graph, Value
from linfuse.graph._program import Partition, Program, Refusal
from linfuse.graph._report import CompileReport, compile_report

__all__ = [
    "CompileReport",
    "Executor",
    "Graph",
    "Partition",
    "Program",
    "Refusal",
    "Statistics",
    "Value",
    "compile_report",
]
