"""One module for each command. Its function `command` declares the arguments, and its docstring is the help.

`asyncrl --help` imports all of these modules. So each imports what does the work inside its function, and within
`heavy_imports` if that loads torch.
"""
