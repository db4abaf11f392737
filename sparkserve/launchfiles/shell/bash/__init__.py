"""Evaluates as much of a bash script as can be known without running a program."""
