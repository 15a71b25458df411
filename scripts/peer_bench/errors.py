"""The two ways to fail, with the exit codes that ibb-local gives them."""


class Fault(Exception):
    """A measurement went wrong."""

    exit_code = 1


class Refusal(Fault):
    """The input is bad. The message names it, the cause and the remedy."""

    exit_code = 2
