"""The Python API, of which the command line is a client. It prints nothing."""
