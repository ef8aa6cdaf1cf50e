"""The ways in which a solution can fail before its values are looked at."""


class BuildError(RuntimeError):
    """It could not be built or loaded here. The first line says why."""


class WrongShape(Exception):
    pass


class WrongDtype(Exception):
    pass
