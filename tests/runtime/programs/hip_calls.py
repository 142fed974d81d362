"""Calling HIP through ctypes, for the jobs in this folder."""

import ctypes


class Hip:
    def __init__(self, library):
        self.library = library

    def call(self, name, *arguments):
        """Call a function that must succeed."""
        assert getattr(self.library, name)(*arguments) == 0, name

    def make(self, name, *arguments):
        """Call a function that gives its result through its first argument, and return that."""
        made = ctypes.c_void_p()
        self.call(name, ctypes.byref(made), *arguments)
        return made
