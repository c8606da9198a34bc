"""Running a model's code against tests.

The code never shares a process with its tests, nor sees what they expect. It runs in one sandbox and they in another,
and only plain data passes between. So nothing that it prints, patches or returns can pass a test that it should fail.
"""
