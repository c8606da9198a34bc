"""Runs reward functions that are not async in processes. Unlike a thread, a process can be killed, and has its own GIL.

The fork server is a fresh Python process, which imports the user's code and runs its `setup`. Graders are forked from
it, so one that is killed is replaced at once, and none inherits a socket or a thread of the worker's. The worker and a
grader exchange lines of JSON.
"""
