#!/usr/bin/env python3
"""The ``envloom`` command, runnable from a checkout. With no arguments it runs a short demo."""

from envloom.cli import main

if __name__ == "__main__":
    main()
