"""Offers joblib the "pytbbobs" backend, whichever of the two packages is imported first."""

from pytbbobs._integrations.import_hook import after_import


def _register() -> None:
    import pytbbobs._integrations.joblib_backend  # noqa: F401


after_import("joblib", _register)
