"""Plain reward functions run in processes, which unlike threads can be stopped, and hold no lock of the worker's.

One process, the template, is started afresh: it imports the code and runs its `setup`. Graders are forked from it, so
one that is stopped is replaced at once, and none holds a socket or a thread of the worker's. They speak JSON.
"""
