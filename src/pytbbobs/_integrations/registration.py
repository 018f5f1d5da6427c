"""Offers our parts to joblib and threadpoolctl, whichever package is imported first."""

from pytbbobs._runtime.import_hook import after_import


def _register_with_joblib() -> None:
    import pytbbobs._integrations.joblib_backend  # noqa: F401


def _register_with_threadpoolctl() -> None:
    import pytbbobs._integrations.threadpoolctl  # noqa: F401


after_import("joblib", _register_with_joblib)
after_import("threadpoolctl", _register_with_threadpoolctl)
