"""The runtime that every library carries: handles, checks, memory and worker threads.

Python never runs this code. It is written in the subset that `language.py` describes, and is
compiled into each library, so that making one takes no C compiler.
"""
